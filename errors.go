package mq

import (
	"fmt"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/txn"
)

// Errors to test for with [errors.Is].
var (
	// ErrInvalid means that an argument, an option or the URL is wrong.
	ErrInvalid = driver.ErrInvalid
	// ErrTooLarge means that a message is past a limit, which the error names.
	ErrTooLarge = driver.ErrTooLarge
	// ErrUnsupported means that this broker cannot do what was asked.
	ErrUnsupported = driver.ErrUnsupported
	// ErrRejected means that at least one group's queue refused the message.
	ErrRejected = driver.ErrRejected
	// ErrUnconfirmed means that the message may or may not have been stored.
	// Any other error from a publish, but for ErrRejected, means that it was not.
	ErrUnconfirmed = driver.ErrUnconfirmed
	// ErrUnavailable means that the broker could not be reached or was too busy.
	ErrUnavailable = driver.ErrUnavailable
	// ErrDenied means that the broker refused the credentials, or that they lack a permission.
	ErrDenied = driver.ErrDenied
	// ErrNotFound means that a topic or group does not exist.
	ErrNotFound = driver.ErrNotFound
	// ErrClosed means that the client or producer has been shut down.
	ErrClosed = driver.ErrClosed
	// ErrResponded means that the delivery has been answered already.
	ErrResponded = consume.ErrResponded
	// ErrLeaseLost means that the message is no longer this handler's to answer.
	ErrLeaseLost = consume.ErrLeaseLost
	// ErrTxAborted means that the transaction has been rolled back.
	ErrTxAborted = txn.ErrAborted
)

// BatchError says which messages of a [Client.PublishBatch] failed.
type BatchError struct {
	// Errs has one entry for each message, nil for those that were confirmed.
	Errs []error
}

// Error counts the failures and shows the first.
func (e *BatchError) Error() string {
	failed, first := 0, 0
	for i, err := range e.Errs {
		if err != nil {
			if failed++; failed == 1 {
				first = i
			}
		}
	}
	if failed == 0 {
		return "mq: no message of the batch failed"
	}
	return fmt.Sprintf("mq: %d of %d messages failed; message %d: %v", failed, len(e.Errs), first, e.Errs[first])
}

// Unwrap lets [errors.Is] match any of the failures.
func (e *BatchError) Unwrap() []error {
	var failures []error
	for _, err := range e.Errs {
		if err != nil {
			failures = append(failures, err)
		}
	}
	return failures
}
