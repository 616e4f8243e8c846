package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

var errOtherMode = fmt.Errorf("%w: the group's first subscription fixed whether it is ordered, and this one differs", driver.ErrInvalid)

var electionBackoff = driverkit.Backoff{First: 5 * time.Millisecond, Max: 200 * time.Millisecond}

func isAny(err error, kinds ...error) bool {
	return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
}

// refusal is the error of a code and the broker's own words, or nil.
func refusal(code int16, message *string) error {
	err := kerr.ErrorForCode(code)
	if err != nil && message != nil && *message != "" {
		return fmt.Errorf("%w (%s)", err, *message)
	}
	return err
}

// classify makes an error of the client or the broker one of the driver's.
func classify(err error, doing string) error {
	if err == nil {
		return nil
	}
	return driverkit.Classify(err, kindOf(err, driver.ErrUnavailable), doing)
}

// awaitElections calls do again, for up to the write timeout, while the cluster answers that a
// leader or coordinator is not ready. That is routine with a new topic, or a broker's restart.
func (c *conn) awaitElections(ctx context.Context, do func() error) error {
	for try, began := 1, time.Now(); ; try++ {
		err := do()
		code, answered := errors.AsType[*kerr.Error](err)
		if !answered || !code.Retriable || time.Since(began) > c.cfg.WriteTimeout || driverkit.Sleep(ctx, electionBackoff.After(try)) != nil {
			return err
		}
	}
}

// kindOf returns passing for a failure that a later try may not meet.
func kindOf(err, passing error) error {
	code, isCode := errors.AsType[*kerr.Error](err)
	switch {
	case errors.Is(err, kgo.ErrClientClosed):
		return driver.ErrClosed
	case errors.Is(err, kerr.UnsupportedSaslMechanism):
		return fmt.Errorf("%w: set the URL key sasl to a mechanism that the broker has", driver.ErrDenied)
	case errors.Is(err, kerr.IllegalSaslState):
		return fmt.Errorf("%w: this listener takes no user or password", driver.ErrDenied)
	case isAny(err, kerr.SaslAuthenticationFailed, kerr.TopicAuthorizationFailed, kerr.GroupAuthorizationFailed, kerr.ClusterAuthorizationFailed):
		return driver.ErrDenied
	case isAny(err, kerr.MessageTooLarge, kerr.RecordListTooLarge):
		return driver.ErrTooLarge
	case isAny(err, kerr.SecurityDisabled, kerr.TopicDeletionDisabled, kerr.UnsupportedVersion):
		return driver.ErrUnsupported
	case !isCode, code.Retriable, isAny(err, kerr.UnknownServerError, kerr.OutOfOrderSequenceNumber, kerr.UnknownProducerID, kerr.InvalidProducerEpoch):
		return passing
	default:
		return driver.ErrInvalid
	}
}
