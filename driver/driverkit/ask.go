package driverkit

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"
)

// Forever is the grace with which [AskAll] waits for every server.
const Forever time.Duration = math.MaxInt64

// AskAll asks every server at once. When one has answered, the rest have grace to do
// so, and then their context ends. It returns the answers in the order of the servers,
// and the failures joined, so there may be both.
func AskAll[S, A any](ctx context.Context, servers []S, grace time.Duration, ask func(context.Context, S) (A, error)) ([]A, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	deadline := time.AfterFunc(Forever, cancel)
	defer deadline.Stop()
	startGrace := sync.OnceFunc(func() { deadline.Reset(grace) })

	all, answered := make([]A, len(servers)), make([]bool, len(servers))
	failures := Each(servers, func(i int, server S) (err error) {
		if all[i], err = ask(ctx, server); err == nil {
			answered[i] = true
			startGrace()
		}
		return err
	})
	answers := all[:0]
	for i, answer := range all {
		if answered[i] {
			answers = append(answers, answer)
		}
	}
	return answers, failures
}

// Each runs do for every item at once, and joins the errors.
func Each[T any](items []T, do func(i int, item T) error) error {
	failures := make([]error, len(items))
	var running sync.WaitGroup
	for i, item := range items {
		running.Go(func() { failures[i] = do(i, item) })
	}
	running.Wait()
	return errors.Join(failures...)
}
