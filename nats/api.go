package nats

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	apiPrefix = jetstream.DefaultAPIPrefix

	// longestElection is how long a cluster may take to replace a leader that has died.
	longestElection = 9 * time.Second
)

// The server's error codes that the client has no name for.
const (
	codeAccountResources  jetstream.ErrorCode = 10002
	codeNoPeers           jetstream.ErrorCode = 10005
	codeNoResources       jetstream.ErrorCode = 10023
	codeNoMemory          jetstream.ErrorCode = 10028
	codeNoStorage         jetstream.ErrorCode = 10047
	codeInvalidStream     jetstream.ErrorCode = 10052
	codeNotClustered      jetstream.ErrorCode = 10074
	codeStoreFailed       jetstream.ErrorCode = 10077
	codeHeadersTooLarge   jetstream.ErrorCode = 10097
	codeNoLimitsForCopies jetstream.ErrorCode = 10120
)

var errNoReply = fmt.Errorf("%w: no reply within the write timeout", driver.ErrUnavailable)

// api is JetStream's management interface, for the length of one [call].
type api struct {
	*conn
	socket  *socket
	js      jetstream.JetStream
	sending func(subject string) // precedes each request
}

// call runs work, and classifies its error. It returns when ctx ends, even while the
// client is stuck in a write, and when one request goes unanswered for the write timeout.
// work may then still be running, so it must share no variable that the caller changes.
func call[T any](ctx context.Context, c *conn, doing string, work func(context.Context, api) (T, error)) (none T, err error) {
	s, err := c.link.Get(ctx)
	if err != nil {
		return none, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(c.cfg.WriteTimeout, func() { cancel(errNoReply) })
	defer silence.Stop()
	defer context.AfterFunc(s.life, func() { cancel(context.Cause(s.life)) })()
	bounded, release := context.WithTimeout(ctx, time.Hour) // the client adds a short deadline where there is none
	defer release()

	a := api{conn: c, socket: s}
	var awaited atomic.Pointer[string]
	a.sending = func(subject string) {
		awaited.Store(&subject)
		silence.Reset(c.cfg.WriteTimeout)
	}
	defer s.watchDenials(func(subject string) {
		if last := awaited.Load(); last != nil && *last == subject {
			cancel(errDenied(subject))
		}
	})()
	trace := &jetstream.ClientTrace{RequestSent: func(subject string, _ []byte) { a.sending(subject) }}
	if a.js, err = jetstream.New(s.Conn, jetstream.WithClientTrace(trace)); err != nil {
		return none, err
	}

	var result T
	done := make(chan error, 1)
	if !c.tasks.Go(func() {
		var err error
		result, err = work(bounded, a)
		done <- err
	}) {
		return none, driver.ErrClosed
	}
	select {
	case err = <-done:
		if err == nil {
			return result, nil
		}
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return none, fmt.Errorf("%s: %w", doing, context.Cause(ctx))
	}
	return none, classify(err, doing)
}

// do is [call] with no result.
func (c *conn) do(ctx context.Context, doing string, work func(context.Context, api) error) error {
	_, err := call(ctx, c, doing, func(ctx context.Context, a api) (struct{}, error) { return struct{}{}, work(ctx, a) })
	return err
}

// lookUp repeats a question that changes nothing, since a server drops those that come
// during an election. The last try waits as long as any request.
func lookUp[T any](ctx context.Context, ask func(context.Context, string) (T, error), name string) (T, error) {
	for range longestElection / time.Second {
		soon, cancel := context.WithTimeout(ctx, time.Second)
		found, err := ask(soon, name)
		if cancel(); !errors.Is(err, context.DeadlineExceeded) {
			return found, err
		}
	}
	return ask(ctx, name)
}

// request is for what package jetstream cannot ask.
func (a api) request(ctx context.Context, subject, body string) (*natsgo.Msg, error) {
	a.sending(subject)
	return a.socket.RequestWithContext(ctx, subject, []byte(body))
}

// countSubjects counts a stream's subjects that match a filter, without listing them.
func (a api) countSubjects(ctx context.Context, stream, filter string) (int, error) {
	reply, err := a.request(ctx, apiPrefix+"STREAM.INFO."+stream, fmt.Sprintf(`{"subjects_filter":%q,"offset":%d}`, filter, 1<<30))
	if err != nil {
		return 0, err
	}
	var page struct {
		Total int
		Error *jetstream.APIError
	}
	if err := json.Unmarshal(reply.Data, &page); err != nil || page.Error == nil {
		return page.Total, err
	}
	return 0, page.Error
}

func errDenied(subject string) error {
	return fmt.Errorf("%w: this user may not publish to %s", driver.ErrDenied, subject)
}

func deniedSubject(err error) (subject string, isPublish bool) {
	_, rest, isPublish := strings.Cut(err.Error(), `Publish to "`)
	subject, _, _ = strings.Cut(rest, `"`)
	return subject, isPublish
}

func hasCode(err error, codes ...jetstream.ErrorCode) bool {
	refusal, ok := errors.AsType[*jetstream.APIError](err)
	for _, code := range codes {
		if ok && refusal.ErrorCode == code {
			return true
		}
	}
	return false
}

func isMissing(err error) bool {
	return hasCode(err, jetstream.JSErrCodeStreamNotFound, jetstream.JSErrCodeConsumerNotFound, jetstream.JSErrCodeConsumerDoesNotExist)
}

func ifFound(err error) error {
	if isMissing(err) || errors.Is(err, driver.ErrNotFound) {
		return nil
	}
	return err
}

// classify makes err one of the driver's errors.
func classify(err error, doing string) error {
	kind := driver.ErrUnavailable
	refusal, refused := errors.AsType[*jetstream.APIError](err)
	switch {
	case errors.Is(err, natsgo.ErrAuthorization), errors.Is(err, natsgo.ErrAuthExpired), errors.Is(err, natsgo.ErrAuthRevoked),
		errors.Is(err, natsgo.ErrAccountAuthExpired):
		kind = driver.ErrDenied
	case errors.Is(err, natsgo.ErrNoResponders):
		doing += " (is JetStream on?)"
	case isMissing(err):
		kind = driver.ErrNotFound
	case hasCode(err, jetstream.JSErrCodeJetStreamNotEnabled, jetstream.JSErrCodeJetStreamNotEnabledForAccount), errors.Is(err, jetstream.ErrNotPullConsumer):
		kind = driver.ErrUnsupported
	case errors.Is(err, natsgo.ErrMaxPayload), hasCode(err, jetstream.JSErrCodeStreamMessageExceedsMaximum, codeHeadersTooLarge):
		kind = driver.ErrTooLarge
	case hasCode(err, codeAccountResources, codeNoResources, codeNoMemory, codeNoStorage, codeStoreFailed):
		kind = driver.ErrRejected
	case hasCode(err, codeNoPeers):
	case hasCode(err, codeInvalidStream, codeNotClustered), refused && refusal.Code == 400:
		kind = driver.ErrInvalid
	}
	return driverkit.Classify(err, kind, doing)
}

// message is one that has been read from a stream, and not delivered.
type message struct {
	Subject  string
	Sequence uint64 `json:"seq"`
	Header   []byte `json:"hdrs"`
	Data     []byte
	Time     time.Time
}

// getMessage returns nil if there is none. It asks the leader, where package jetstream
// may ask a replica that lags.
func (a api) getMessage(ctx context.Context, stream, query string) (*message, error) {
	reply, err := a.request(ctx, apiPrefix+"STREAM.MSG.GET."+stream, query)
	if err != nil {
		return nil, err
	}
	var answer struct {
		Message *message
		Error   *jetstream.APIError
	}
	if err := json.Unmarshal(reply.Data, &answer); err != nil || answer.Error == nil || answer.Error.ErrorCode == jetstream.JSErrCodeMessageNotFound {
		return answer.Message, err
	}
	return nil, answer.Error
}

func (m *message) stored(stream string) stored {
	header, _ := natsgo.DecodeHeadersMsg(m.Header) // nil if there is none, or it is damaged
	return stored{stream: stream, sequence: m.Sequence, at: m.Time, header: header, body: m.Data}
}
