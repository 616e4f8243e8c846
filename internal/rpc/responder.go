package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

var errNoReply = errors.New("it gave the request up")

// Result is what came of the work on a request.
type Result struct {
	Outcome consume.Outcome
	Err     error // as the work returned it
	// With neither Reply nor Refusal, middleware has dropped the request.
	Reply   *driver.Message
	Refusal error // why the reply cannot be sent
}

// Responder answers the requests of one topic.
type Responder struct {
	Publisher *publish.Publisher
	Topic     string
	Work      func(context.Context, *consume.Attempt, *driver.Message) Result
}

// Handle is a [consume.Handler].
func (r *Responder) Handle(a *consume.Attempt, request *driver.Message) consume.Outcome {
	id, deadline := request.Headers[stored.RequestID], stored.ParseTime(request.Headers[stored.RequestDeadline])
	if id == "" {
		if replier, ok := r.Publisher.Conn.(driver.Replier); !ok || !replier.WantsReply(request) {
			return r.Work(a, a, request).Outcome
		}
		deadline = cmp.Or(stored.ParseTime(request.Headers[stored.Expires]), time.Now().Add(consume.MaxDelay)) // it names none
	}
	ctx, cancel := context.WithDeadline(a, deadline)
	defer cancel()

	result := r.work(ctx, a, request)
	outcome, byHand := a.Answered()
	if outcome.Action == consume.Finish {
		outcome = result.Outcome
	}
	if a.Err() != nil || comesBack(a, outcome, byHand, deadline) {
		return result.Outcome
	}

	var failure error
	switch {
	case !time.Now().Before(deadline): // nobody is waiting
	case outcome.Action != consume.Finish:
		failure = r.send(ctx, request, errorReply(cmp.Or(outcome.Err, result.Err, errNoReply)))
	case result.Refusal != nil:
		failure = errors.Join(result.Refusal, r.send(ctx, request, errorReply(fmt.Errorf("its reply was refused: %w", result.Refusal))))
	case result.Reply != nil:
		failure = r.send(ctx, request, *result.Reply)
	}
	if failure != nil {
		a.Log().Error("mq: reply not sent", "id", request.ID, "error", failure)
	}
	if outcome.Action == consume.Reject {
		return result.Outcome
	}
	if result.Err != nil {
		a.Log().Warn("mq: responder failed", "id", request.ID, "error", result.Err)
	}
	return consume.Outcome{}
}

// comesBack reports whether the responder has asked for another attempt, and will
// get it in time.
func comesBack(a *consume.Attempt, outcome consume.Outcome, byHand bool, deadline time.Time) bool {
	plainError := outcome.Delay == consume.DefaultDelay && !byHand
	asked := outcome.Action == consume.Snooze || outcome.Action == consume.Requeue && !plainError && !a.IsLast()
	return asked && outcome.Delay < time.Until(deadline)
}

func (r *Responder) work(ctx context.Context, a *consume.Attempt, request *driver.Message) (result Result) {
	defer func() {
		if cause := recover(); cause != nil {
			a.Log().Error("mq: responder panicked", "id", request.ID, "panic", cause, "stack", string(debug.Stack()))
			a.SetManual(false)
			err := fmt.Errorf("panic: %v", cause)
			result = Result{Outcome: consume.Outcome{Action: consume.Requeue, Delay: consume.DefaultDelay, Err: err}, Err: err}
		}
	}()
	return r.Work(ctx, a, request)
}

func errorReply(err error) driver.Message {
	return driver.Message{ID: stored.NewID(), Headers: map[string]string{stored.ReplyError: stored.ErrorText(err)}, Timestamp: time.Now()}
}

func (r *Responder) send(ctx context.Context, request *driver.Message, reply driver.Message) error {
	if replier, ok := r.Publisher.Conn.(driver.Replier); ok && request.Headers[stored.RequestID] == "" {
		ctx, cancel := context.WithTimeout(ctx, wait.CallTimeout)
		defer cancel()
		_, err := publish.Persist(ctx, func(ctx context.Context) error { return replier.Reply(ctx, request, &reply) })
		return err
	}
	reply.Headers = stored.With(reply.Headers, map[string]string{stored.RequestID: request.Headers[stored.RequestID]})
	to := driver.Address{Topic: stored.Replies(r.Topic).Topic}
	if from := request.Headers[stored.RequestFrom]; driver.CheckName("label", from) == nil {
		to.Group = from
	}
	return r.Publisher.Copy(ctx, &driver.Outgoing{Message: reply, To: to})
}
