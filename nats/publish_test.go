package nats_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	natsgo "github.com/nats-io/nats.go"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/nats"
)

// While a stream changes leader, both the old and the new one may answer.
func TestALateConfirmIsNotTakenForTheNextMessage(t *testing.T) {
	r := newRig(t)
	conn := openDriver(t, r.host())
	send := func(timeout time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		m := &driver.Outgoing{To: driver.Address{Topic: r.name}, Message: driver.Message{ID: "order"}}
		conn.Publish(ctx, []*driver.Outgoing{m})
		return m.Err
	}
	must(t, send(patience))
	must(t, r.js.DeleteStream(t.Context(), r.name))
	var first *natsgo.Msg
	_, err := r.js.Conn().Subscribe(r.name, func(m *natsgo.Msg) {
		if first == nil {
			first = m
			_ = first.Respond(fmt.Appendf(nil, `{"error":{"code":503,"err_code":10023},"stream":%q,"seq":0}`, r.name))
		} else {
			_ = first.Respond(fmt.Appendf(nil, `{"stream":%q,"seq":2}`, r.name))
		}
	})
	must(t, errors.Join(err, r.js.Conn().Flush()))
	wantError(t, send(patience), mq.ErrRejected)
	wantError(t, send(time.Second), mq.ErrUnconfirmed)
}

func TestAResponderRemembersNoRequester(t *testing.T) {
	r := newRig(t)
	conn := openDriver(t, r.host(), func(cfg *driver.Config) {
		cfg.Traits = func(string) driver.Traits { return driver.Traits{Internal: true, NoGroups: true, Addressed: true} }
	})
	in := make(inbox, 100)
	_, err := conn.Receive(t.Context(), driver.Intake{Address: driver.Address{Topic: r.name, Group: "client.49"}, Mode: driver.Private, Window: 100}, in)
	must(t, err)
	for i := range 50 {
		m := &driver.Outgoing{To: driver.Address{Topic: r.name, Group: fmt.Sprint("client.", i)}, Message: driver.Message{ID: fmt.Sprint(i)}}
		conn.Publish(t.Context(), []*driver.Outgoing{m})
		must(t, m.Err)
	}
	equal(t, "the last requester's first reply", next(t, in).ID, "49")
	equal(t, "routes", nats.CountRoutes(conn), 1)
}
