package driverkit

import (
	"errors"
	"fmt"

	"github.com/mq/mq/driver"
)

// GroupTopic returns the topic that reaches an address on a broker that cannot publish
// to one group. That is the group's retry topic, which it reads beside the real one,
// unless the topic has [driver.Traits.OneGroup].
func GroupTopic(to driver.Address, oneGroup bool) string {
	if to.Group == "" || oneGroup {
		return to.Topic
	}
	return driver.Derive("retry", to.Topic, to.Group)
}

// Classify makes err one of the driver's errors, of the given kind unless it has one.
// doing says what failed. It returns nil for nil.
func Classify(err, kind error, doing string) error {
	if err == nil {
		return nil
	}
	for _, known := range []error{
		driver.ErrInvalid, driver.ErrTooLarge, driver.ErrUnsupported, driver.ErrRejected, driver.ErrUnconfirmed,
		driver.ErrUnavailable, driver.ErrDenied, driver.ErrNotFound, driver.ErrClosed,
	} {
		if errors.Is(err, known) {
			return err
		}
	}
	return fmt.Errorf("%w: %s: %w", kind, doing, err)
}

// Reclassify returns an error of the given kind with only the text of cause, so that
// no kind in cause can contradict it.
func Reclassify(cause, kind error) error { return fmt.Errorf("%w: %s", kind, cause.Error()) }

// FailAll gives every message the same result.
func FailAll(batch []*driver.Outgoing, err error) {
	for _, m := range batch {
		m.Err = err
	}
}
