package rabbit

import (
	"context"
	"sync"
	"time"

	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rabbit/internal/wire"
)

// auxiliaryLinger is how long the auxiliary stays open for a next use.
const auxiliaryLinger = 5 * time.Second

// auxiliary is the connection for requests that the broker may answer by dropping it.
// It does that when it cannot start a queue or reach its leader, and once its
// dead-lettering has crashed, for every rung until it restarts.
type auxiliary struct {
	*driverkit.Link[*wire.Conn]

	mu    sync.Mutex
	users int
	idle  *time.Timer
}

func (a *auxiliary) ensure(ctx context.Context, needs []resource) error {
	return a.use(ctx, func(w *wire.Conn) error {
		_, err := ensure(ctx, w, needs...)
		return err
	})
}

func (a *auxiliary) use(ctx context.Context, work func(*wire.Conn) error) error {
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

func (a *auxiliary) leave(w *wire.Conn) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.users--; w == nil {
		return
	}
	a.stopTimer()
	a.idle = time.AfterFunc(auxiliaryLinger, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.users == 0 {
			_ = w.Close()
		}
	})
}

func (a *auxiliary) stopTimer() {
	if a.idle != nil {
		a.idle.Stop()
	}
}
