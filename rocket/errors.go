package rocket

import (
	"errors"
	"fmt"
	"strings"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

var (
	errClosed     = fmt.Errorf("%w: connection", driver.ErrClosed)
	errNoBroker   = fmt.Errorf("%w: no broker is known", driver.ErrUnavailable)
	errNoMaster   = fmt.Errorf("%w: no RocketMQ master", driver.ErrUnavailable)
	errBehind     = fmt.Errorf("%w: an earlier message to the same queue was not confirmed", driver.ErrUnavailable)
	errOutOfPlace = fmt.Errorf("%w: a record from outside the offsets that were pulled", remoting.ErrMalformed)
)

// explain gives the failure of a request that stores no message its place among
// the driver's errors, unless it has one.
func explain(err error, doing string) error {
	if remoting.Refused(err, remoting.NoPermission) {
		return driverkit.Classify(err, driver.ErrDenied, doing)
	}
	return driverkit.Classify(err, driver.ErrUnavailable, doing)
}

// missing reports a topic or group that an operator has to create.
func missing(kind, name, because string) error {
	return fmt.Errorf("%w: RocketMQ has no %s %q, and %s; create it, or call Provision as an administrator",
		driver.ErrDenied, kind, name, because)
}

// sendError says what became of a message that was sent to topic, or of a commit.
func sendError(err error, topic string) error {
	if err == nil {
		return nil
	}
	refusal, refused := errors.AsType[*remoting.Refusal](err)
	kind := driver.ErrUnconfirmed
	switch {
	case errors.Is(err, remoting.ErrNotSent):
		kind = driver.ErrUnavailable
	case refused:
		kind = refusalKind(refusal)
	}
	if errors.Is(kind, driver.ErrDenied) {
		return fmt.Errorf("%w: sending needs Pub on topic %q: %w", kind, topic, err)
	}
	return fmt.Errorf("%w: sending to topic %q: %w", kind, topic, err)
}

func refusalKind(r *remoting.Refusal) error {
	says := func(words string) bool { return strings.Contains(r.Remark, words) }
	switch r.Status {
	case remoting.FlushTimeout, remoting.NoReplica, remoting.ReplicaTimeout:
		return driver.ErrUnreplicated
	case remoting.SystemBusy, remoting.ServiceNotAvailable, remoting.GoAway, remoting.NoSuchTopic, remoting.InvalidParameter:
		return driver.ErrUnavailable
	case remoting.NoPermission:
		if says("sending message is forbidden") { // the broker is being drained
			return driver.ErrUnavailable
		}
		return driver.ErrDenied
	case remoting.MessageIllegal:
		if _, mismatch := expectedType(r); mismatch { // the type has changed, and is looked up again
			return driver.ErrUnavailable
		}
		if says("length") {
			return driver.ErrTooLarge
		}
		return driver.ErrInvalid
	case remoting.SystemError:
		if says("size exceeded") {
			return driver.ErrTooLarge
		}
		if says("in-sync replicas not enough") {
			return driver.ErrUnavailable
		}
		if says("timerWheelEnable") {
			return driver.ErrUnsupported
		}
	}
	return driver.ErrUnconfirmed
}

func isDenial(err error) bool { return errors.Is(err, driver.ErrDenied) }

// blamesAMessage reports whether a batch may have been refused for one of its messages.
func blamesAMessage(err error) bool {
	return errors.Is(err, driver.ErrTooLarge) || errors.Is(err, driver.ErrInvalid)
}
