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

// annex is the connection on which the ways of delayed messages are declared. A
// broker that cannot start a queue drops the connection that asked for it, and
// one whose dead-lettering has crashed does so for every rung until it restarts.
type annex struct {
	*redial.Link[*wire.Conn]

	mu    sync.Mutex
	users int
	idle  *time.Timer
}

func (a *annex) ensure(ctx context.Context, needs []resource) error {
	a.mu.Lock()
	a.users++
	a.mu.Unlock()
	w, err := a.Get(ctx)
	defer a.leave(w)
	if err == nil {
		_, err = ensure(ctx, w, needs...)
	}
	return err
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
