package main

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// seesIntoPipes says whether a writer can tell what is unread in its pipe.
const seesIntoPipes = true

// handOver returns, for a pipe, a writer that waits until the reader has taken what
// was written. A pipe's buffer is lost with its reader, and a reader such as head
// discards what it reads ahead; with one write in the pipe at a time neither happens.
func handOver(w io.Writer) io.Writer {
	if pipe := asPipe(w); pipe != nil {
		return unbufferedPipe{pipe}
	}
	return w
}

// pipeSpin is how long a write watches the pipe before it sleeps. The kernel adds as
// much to the shortest sleep, and a reader that keeps up needs far less.
const pipeSpin = 50 * time.Microsecond

type unbufferedPipe struct{ file *os.File }

func (p unbufferedPipe) Write(data []byte) (int, error) {
	n, err := p.file.Write(data)
	if err != nil {
		return n, err
	}
	// The kernel reports a reader that has gone, but not a pipe that has emptied.
	watch := []unix.PollFd{{Fd: int32(p.file.Fd())}}
	spinUntil := time.Now().Add(pipeSpin)
	for pause := 10 * time.Microsecond; ; {
		unread, err := unix.IoctlGetUint32(int(watch[0].Fd), unix.TIOCINQ)
		if err != nil || unread == 0 {
			return n, err
		}
		if time.Now().Before(spinUntil) {
			_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // the reader may need this core
			continue
		}
		if watch[0].Revents&unix.POLLERR != 0 {
			return n, unix.EPIPE
		}
		if _, err := unix.Ppoll(watch, new(unix.NsecToTimespec(pause.Nanoseconds())), nil); err != nil && !errors.Is(err, unix.EINTR) {
			return n, err
		}
		pause = min(2*pause, 20*time.Millisecond)
	}
}
