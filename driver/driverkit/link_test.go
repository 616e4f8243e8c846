package driverkit

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq/driver"
)

type conn struct{ broken, closed bool }

func (c *conn) Broken() bool { return c.broken }
func (c *conn) Close() error { c.closed = true; return nil }

func TestLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dials, refused := 0, errors.New("refused")
		link := NewLink(func(context.Context) (*conn, error) {
			time.Sleep(time.Millisecond)
			if dials++; dials == 1 {
				return nil, refused
			}
			return &conn{}, nil
		})
		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() { _, _ = link.Get(t.Context()) })
		}
		callers.Wait()
		if _, err := link.Get(t.Context()); !errors.Is(err, refused) || dials != 1 {
			t.Fatalf("callers made %d dials and got %v; want them to share one failure", dials, err)
		}

		time.Sleep(redialPause)
		first, _ := link.Get(t.Context())
		first.broken = true
		second, _ := link.Get(t.Context())
		if second == first || !first.closed {
			t.Fatal("a broken connection was not closed and replaced")
		}

		_ = link.Close()
		if _, err := link.Get(t.Context()); !errors.Is(err, driver.ErrClosed) || !second.closed {
			t.Fatalf("after Close: %v, closed %v", err, second.closed)
		}
	})
}
