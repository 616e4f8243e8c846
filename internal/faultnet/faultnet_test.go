package faultnet_test

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq/internal/faultnet"
)

func dialEcho(context.Context, string, string) (net.Conn, error) {
	near, far := net.Pipe()
	go func() { _, _ = io.Copy(far, far) }()
	return near, nil
}

func TestFaults(t *testing.T) {
	for name, c := range map[string]struct {
		fault             faultnet.Fault
		dial, write, read error // under the fault
		readOnceHealed    error
	}{
		"Refuse":          {faultnet.Refuse, syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.ECONNRESET, syscall.ECONNRESET},
		"BlackHole":       {faultnet.BlackHole, context.DeadlineExceeded, nil, os.ErrDeadlineExceeded, os.ErrDeadlineExceeded},
		"StopReading":     {faultnet.StopReading, nil, os.ErrDeadlineExceeded, os.ErrDeadlineExceeded, os.ErrDeadlineExceeded},
		"WithholdReplies": {faultnet.WithholdReplies, nil, nil, os.ErrDeadlineExceeded, nil},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				network := faultnet.New(dialEcho)
				conn, err := network.Dial(t.Context(), "tcp", "echo:7")
				if err != nil {
					t.Fatal(err)
				}
				expect := func(what string, op func([]byte) (int, error), want error) {
					t.Helper()
					_ = conn.SetDeadline(time.Now().Add(time.Second))
					if _, err := op([]byte{1}); !errors.Is(err, want) {
						t.Errorf("%s: got %v, want %v", what, err, want)
					}
				}

				network.Inject(c.fault)
				expect("write", conn.Write, c.write)
				expect("read", conn.Read, c.read)
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				second, err := network.Dial(ctx, "tcp", "echo:7")
				if !errors.Is(err, c.dial) {
					t.Errorf("dial: got %v, want %v", err, c.dial)
				}
				if err == nil {
					_ = second.Close()
				}
				if network.Hits() == 0 {
					t.Error("the fault counted no hit")
				}

				network.Heal()
				expect("read once healed", conn.Read, c.readOnceHealed)
				if _ = conn.Close(); network.Open() != 0 {
					t.Errorf("%d connections count as open", network.Open())
				}
			})
		})
	}
}
