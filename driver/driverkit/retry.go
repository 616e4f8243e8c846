// Package driverkit has what drivers share: retrying, redialling, asking several
// servers at once, and keeping track of deliveries. A driver may use any or none of it.
package driverkit

import (
	"context"
	"fmt"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
)

// Retry calls do until its error is not [driver.Retryable], with backoff in between.
// It gives up when ctx ends, or after so many tries unless that is 0.
func Retry(ctx context.Context, tries int, do func(context.Context) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	for try := 1; ; try++ {
		err := do(ctx)
		if !driver.Retryable(err) || try == tries {
			return err
		}
		if ended := backoff.Sleep(ctx, backoff.Reconnect.After(try)); ended != nil {
			return fmt.Errorf("%w: %w", ended, err)
		}
	}
}
