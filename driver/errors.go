package driver

import (
	"errors"
	"fmt"
)

// The errors that a driver wraps to say what became of a call. Package mq has
// the same values under the same names.
var (
	// ErrInvalid means that an argument or a URL is wrong.
	ErrInvalid = errors.New("mq: invalid")
	// ErrTooLarge means that a message is past a size limit.
	ErrTooLarge = errors.New("mq: too large")
	// ErrUnsupported means that this broker cannot do what was asked.
	ErrUnsupported = errors.New("mq: unsupported")
	// ErrRejected means that at least one group's queue refused the message.
	ErrRejected = errors.New("mq: rejected by the broker")
	// ErrUnconfirmed means that the message may or may not have been stored.
	ErrUnconfirmed = errors.New("mq: unconfirmed")
	// ErrUnreplicated is the [ErrUnconfirmed] of a message that consumers will get,
	// but that the broker could not make as durable as it is set to. Sending it
	// again would only multiply it, so mq does not, and counts a copy as made.
	ErrUnreplicated = fmt.Errorf("%w: stored, but not yet replicated or flushed", ErrUnconfirmed)
	// ErrUnavailable means that nothing was stored, and a later try may succeed.
	ErrUnavailable = errors.New("mq: broker unavailable")
	// ErrDenied means that the broker refused the credentials, or that they lack a permission.
	ErrDenied = errors.New("mq: access denied")
	// ErrNotFound means that a topic or group does not exist.
	ErrNotFound = errors.New("mq: not found")
	// ErrClosed means that the client has been shut down.
	ErrClosed = errors.New("mq: closed")
)

// Retryable reports whether a call that failed with err is worth making again.
func Retryable(err error) bool {
	return errors.Is(err, ErrUnavailable) || errors.Is(err, ErrUnconfirmed) && !errors.Is(err, ErrUnreplicated)
}

// Stored reports whether consumers will get a message whose publish returned err.
func Stored(err error) bool { return err == nil || errors.Is(err, ErrUnreplicated) }
