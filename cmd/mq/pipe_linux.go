package main

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// handOver returns, for a pipe, a writer that waits until the reader has taken what
// was written. A pipe's buffer is lost with its reader, and a reader such as head
// discards what it reads ahead; with one write in the pipe at a time neither happens.
func handOver(w io.Writer) io.Writer {
	if file, ok := w.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Mode()&os.ModeNamedPipe != 0 {
			return unbufferedPipe{file}
		}
	}
	return w
}

type unbufferedPipe struct{ file *os.File }

func (p unbufferedPipe) Write(data []byte) (int, error) {
	n, err := p.file.Write(data)
	if err != nil {
		return n, err
	}
	// The kernel reports a reader that has gone, but not a pipe that has emptied.
	watch := []unix.PollFd{{Fd: int32(p.file.Fd())}}
	for pause := 10 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		unread, err := unix.IoctlGetUint32(int(watch[0].Fd), unix.TIOCINQ)
		if err != nil || unread == 0 {
			return n, err
		}
		if watch[0].Revents&unix.POLLERR != 0 {
			return n, unix.EPIPE
		}
		if _, err := unix.Ppoll(watch, new(unix.NsecToTimespec(pause.Nanoseconds())), nil); err != nil && !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
