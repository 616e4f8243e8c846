package driverkit

import (
	"context"
	"sync"
)

// Tasks are the goroutines that a Close must wait for, and the context that ends them.
type Tasks struct {
	ctx    context.Context
	cancel context.CancelFunc

	mu      sync.RWMutex // orders Go and Wait
	running sync.WaitGroup
}

// NewTasks returns tasks that end with ctx at the latest.
func NewTasks(ctx context.Context) *Tasks {
	t := &Tasks{}
	t.ctx, t.cancel = context.WithCancel(ctx)
	return t
}

// Context ends with [Tasks.Stop].
func (t *Tasks) Context() context.Context { return t.ctx }

// Go starts a task, unless the tasks have been stopped, and reports whether it did.
func (t *Tasks) Go(task func()) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if t.ctx.Err() != nil {
		return false
	}
	t.running.Go(task)
	return true
}

// Bind returns a context that ends with ctx or with [Tasks.Stop].
func (t *Tasks) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	if t.ctx.Err() != nil {
		cancel()
	}
	unbind := context.AfterFunc(t.ctx, cancel)
	return ctx, func() {
		unbind()
		cancel()
	}
}

// Stop ends the context, and lets no more tasks start. A task may call it.
func (t *Tasks) Stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cancel()
}

// Close stops the tasks, and waits until all have returned.
func (t *Tasks) Close() {
	t.Stop()
	t.running.Wait()
}
