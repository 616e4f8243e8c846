package nats_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"testing"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

// The server ends such a request without a word.
func TestAPullThatUsesItsLastByteIsFollowedByAnother(t *testing.T) {
	r := newRig(t)
	stream := r.plainStream(jetstream.StreamConfig{Name: r.name})
	for i := range 3 {
		r.publishPlain(r.name, fmt.Sprint(i), nil)
	}
	_, err := stream.CreateConsumer(r.Context(), jetstream.ConsumerConfig{Durable: "measure"})
	must(t, err)
	sample, err := r.js.Conn().Request("$JS.API.CONSUMER.MSG.NEXT."+r.name+".measure", nil, patience)
	must(t, err)
	_, err = stream.CreateConsumer(r.Context(), jetstream.ConsumerConfig{Durable: "billing", MaxRequestMaxBytes: sample.Size(), AckWait: 2 * patience})
	must(t, err)

	in := make(inbox, 10)
	_, err = openDriver(t, r.host()).Receive(t.Context(), driver.Intake{Address: driver.Address{Topic: r.name, Group: "billing"}, Window: 10}, in)
	must(t, err)
	for i := range 3 {
		equal(t, "body", string(next(t, in).Body), fmt.Sprint(i))
	}
}

// withoutResets sends each request to reset a consumer where nobody answers.
type withoutResets struct{ net.Conn }

func (c withoutResets) Write(p []byte) (int, error) {
	return c.Conn.Write(bytes.ReplaceAll(p, []byte("$JS.API.CONSUMER.RESET"), []byte("$NO.API.CONSUMER.RESET")))
}

type healthInbox struct {
	inbox
	causes chan error
	lost   chan driver.Source
}

func (in healthInbox) Lost(source driver.Source) { in.lost <- source }

func (in healthInbox) Degraded(cause error) {
	select {
	case in.causes <- cause:
	default:
	}
}

func (r *rig) orderedIntake(window int) driver.Intake {
	return driver.Intake{Address: driver.Address{Topic: r.name, Group: "billing"}, Mode: driver.Ordered, Window: window}
}

// takeLock acts as a member of group billing that has taken the owner for dead.
func (r *rig) takeLock() {
	r.Helper()
	owner, err := r.js.Conn().Subscribe(natsgo.NewInbox(), func(m *natsgo.Msg) { _ = m.Respond(nil) })
	must(r.T, errors.Join(err, r.js.Conn().Flush()))
	r.publishPlain("_MQ."+r.name+".kept.lock.billing", fmt.Sprintf(`{"owner":%q}`, owner.Subject), nil)
}

func TestAMemberThatStandsByIsNotDegraded(t *testing.T) {
	r := newRig(t)
	r.finishAroundTheFirst(mq.WithOrdering())
	conn := openDriver(t, r.host(), func(cfg *driver.Config) {
		cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := dial(ctx, network, address)
			return withoutResets{c}, err
		}
	})
	in := healthInbox{make(inbox, 10), make(chan error, 1000), make(chan driver.Source, 1)}
	_, err := conn.Receive(t.Context(), r.orderedIntake(10), in)
	must(t, err)
	wantError(t, next(t, in.causes), mq.ErrUnavailable)

	r.takeLock()
	eventually(t, "the member is well again", func() bool { return len(in.causes) > 0 && <-in.causes == nil })
}

// A reset renumbers the deliveries, which could hide a missing one from the new owner.
func TestAMemberThatHasLostTheLockResetsNothing(t *testing.T) {
	r := newRig(t)
	in := healthInbox{make(inbox, 10), make(chan error, 1000), make(chan driver.Source, 1)}
	member, err := openDriver(t, r.host()).Receive(t.Context(), r.orderedIntake(1), in)
	must(t, err)
	publish(t, r.mq, r.name, numbered(3)...)
	first := next(t, in.inbox)
	resets, err := r.js.Conn().SubscribeSync("$JS.API.CONSUMER.RESET." + r.name + ".*")
	must(t, err)

	r.takeLock()
	_, err = r.js.Conn().Request("$JS.API.CONSUMER.MSG.NEXT."+r.name+".billing", nil, patience)
	must(t, err)
	member.Ack([]driver.Receipt{first.Receipt}) // its next delivery shows a gap
	next(t, in.lost)
	must(t, r.js.Conn().Flush())
	n, _, _ := resets.Pending()
	equal(t, "resets", n, 0)
}
