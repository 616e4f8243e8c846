package main

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/mq/mq"
)

const (
	exitOK          = 0
	exitFailure     = 1
	exitUsage       = 2
	exitUnavailable = 3
	exitDenied      = 4
	exitUnsupported = 5
	exitRefused     = 6
	exitUnconfirmed = 7
	exitNotFound    = 8
	exitLeft        = 9
	exitStopped     = 10
	exitInterrupted = 130
	exitBrokenPipe  = 141
)

const exitCodeHelp = `Exit codes:
    0  done
    1  any other failure
    2  a wrong argument, flag, name or URL
    3  the broker could not be reached
    4  the broker refused the credentials, or they lack a permission
    5  this broker cannot do what was asked
    6  a message was refused: too large, malformed or rejected
    7  a message may or may not have been stored
    8  a topic, a group or a dead letter does not exist
    9  a move ended with messages still in the source
   10  nothing was changed: it was not confirmed, or the group has members
  130  interrupted before the work was done
  141  standard output was closed`

// codedError is a failure of the command's own, not the library's.
type codedError struct {
	code int
	text string
}

func (e *codedError) Error() string { return e.text }

func failure(code int, format string, args ...any) error {
	return &codedError{code, fmt.Sprintf(format, args...)}
}

func usageError(format string, args ...any) error { return failure(exitUsage, format, args...) }

// outputError marks a failed write to standard output, since a broker's socket
// can give EPIPE too.
func outputError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.EPIPE):
		return failure(exitBrokenPipe, "%v", err)
	}
	return failure(exitFailure, "%v", err)
}

// exitCode puts doubt about a message first, as a script must not simply retry then.
func exitCode(err error) int {
	coded, isCoded := errors.AsType[*codedError](err)
	switch {
	case errors.Is(err, mq.ErrUnconfirmed):
		return exitUnconfirmed
	case isCoded:
		return coded.code
	case errors.Is(err, context.Canceled):
		return exitInterrupted
	case errors.Is(err, mq.ErrDenied):
		return exitDenied
	case errors.Is(err, mq.ErrTooLarge), errors.Is(err, mq.ErrRejected):
		return exitRefused
	case errors.Is(err, mq.ErrNotFound):
		return exitNotFound
	case errors.Is(err, mq.ErrInvalid):
		return exitUsage
	case errors.Is(err, mq.ErrUnsupported):
		return exitUnsupported
	case errors.Is(err, mq.ErrUnavailable), errors.Is(err, context.DeadlineExceeded):
		return exitUnavailable
	}
	return exitFailure
}
