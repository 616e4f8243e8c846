// Package backoff spaces out the tries of something that keeps failing.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Policy is a wait that doubles from First up to Max.
type Policy struct {
	First, Max time.Duration
}

// Reconnect is short enough for traffic to resume within seconds of a broker's return.
var Reconnect = Policy{First: 25 * time.Millisecond, Max: 2 * time.Second}

// After returns the wait after so many failures, counting from 1. Up to a fifth
// is added at random, or taken off at Max, so that clients fall out of step.
func (p Policy) After(failures int) time.Duration {
	wait := p.First
	for ; failures > 1 && wait < p.Max/2; failures-- {
		wait *= 2
	}
	if failures > 1 || wait >= p.Max {
		return p.Max - rand.N(p.Max/5+1)
	}
	return wait + rand.N(min(wait/5, p.Max-wait)+1)
}

// WorthLogging thins out the reports of a failure that repeats.
func WorthLogging(failures int) bool {
	return failures&(failures-1) == 0 || failures%64 == 0
}

// Sleep waits for d, or returns the error of ctx if that ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
