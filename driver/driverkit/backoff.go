package driverkit

import (
	"context"
	"time"

	"github.com/mq/mq/internal/backoff"
)

// Backoff is a wait that doubles from First up to Max.
type Backoff struct {
	First, Max time.Duration
}

// After returns the wait after so many failures, counting from 1, with some jitter.
func (b Backoff) After(failures int) time.Duration { return backoff.Policy(b).After(failures) }

// ReconnectWait is [Backoff.After] for the backoff with which mq reconnects.
func ReconnectWait(failures int) time.Duration { return backoff.Reconnect.After(failures) }

// Sleep waits for d, or returns the error of ctx if that ends first.
func Sleep(ctx context.Context, d time.Duration) error { return backoff.Sleep(ctx, d) }

// WorthLogging thins out the reports of a failure that repeats.
func WorthLogging(failures int) bool { return backoff.WorthLogging(failures) }
