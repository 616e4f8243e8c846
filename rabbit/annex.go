package rabbit

import (
	"context"
	"sync"
	"time"

	"github.com/mq/mq/internal/redial"
	"github.com/mq/mq/rabbit/internal/wire"
)

// annexLinger is how long the annex stays open for a next use.
const annexLinger = 5 * time.Second

// annex is the connection for requests that the broker may answer by dropping it.
// It does that when it cannot start a queue or reach its leader, and once its
// dead-lettering has crashed, for every rung until it restarts.
type annex struct {
	*redial.Link[*wire.Conn]

	mu    sync.Mutex
	users int
	idle  *time.Timer
}

func (a *annex) ensure(ctx context.Context, needs []resource) error {
	return a.use(ctx, func(w *wire.Conn) error {
		_, err := ensure(ctx, w, needs...)
		return err
	})
}

func (a *annex) use(ctx context.Context, work func(*wire.Conn) error) error {
	a.mu.Lock()
	a.users++
	a.mu.Unlock()
	w, err := a.Get(ctx)
	defer a.leave(w)
	if err != nil {
		return err
	}
	return work(w)
}

func (a *annex) leave(w *wire.Conn) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.users--; w == nil {
		return
	}
	a.stopTimer()
	a.idle = time.AfterFunc(annexLinger, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.users == 0 {
			_ = w.Close()
		}
	})
}

func (a *annex) stopTimer() {
	if a.idle != nil {
		a.idle.Stop()
	}
}
