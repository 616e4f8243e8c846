package mq_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mem"
)

// halving is mem with half messages of its own, which it asks about when the test says so.
type halving struct {
	driver.Conn
	adopt func(context.Context, *driver.Outgoing) error
}

func (h *halving) Keys() []string { return nil }

func (h *halving) Open(ctx context.Context, cfg driver.Config) (_ driver.Conn, err error) {
	h.Conn, err = mem.Driver.Open(ctx, cfg)
	return h, err
}

func (h *halving) JoinProducers(_ context.Context, _ string, adopt func(context.Context, *driver.Outgoing) error) (driver.Producers, error) {
	h.adopt = adopt
	return half{conn: h.Conn}, nil
}

// half is its own driver.Producers.
type half struct {
	conn driver.Conn
	out  driver.Outgoing
}

func (h half) Prepare(_ context.Context, out *driver.Outgoing) (driver.Half, error) {
	return half{h.conn, *out}, nil
}

func (h half) Commit(ctx context.Context) error {
	h.conn.Publish(ctx, []*driver.Outgoing{&h.out})
	return h.out.Err
}

func (half) Rollback(context.Context) error { return nil }
func (half) Close(context.Context) error    { return nil }

func TestHalfThatIsAskedAboutTwiceIsDeliveredOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, broker := t.Context(), &halving{}
		client, err := mq.OpenDriver(ctx, broker, "mem://"+mq.NewID())
		must(err)
		defer func() { must(client.Close()) }()

		d := &diary{Client: client, t: t, start: time.Now()}
		d.subscribe(func(m *mq.Delivery) error {
			if m.Key != "" || m.Headers != nil {
				t.Errorf("it has gained the key %q and the headers %v", m.Key, m.Headers)
			}
			return nil
		})
		_, err = client.TxProducer(ctx, "p", func(context.Context, *mq.Prepared) (mq.TxState, error) {
			time.Sleep(time.Second)
			return mq.TxCommit, nil
		})
		must(err)

		orphan := driver.Outgoing{To: driver.Address{Topic: "t"}, Message: driver.Message{ID: "m", Body: []byte("a"), Timestamp: time.Now()}}
		must(broker.adopt(ctx, &orphan))
		must(broker.adopt(ctx, &orphan))
		d.expect(time.Hour, "a#1@1m0s")
	})
}

// A broker that is behind asks about a half however quickly it was decided, and may ask
// one member after another.
func TestLateCopiesOfADecidedHalfAreNotChecked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, url := t.Context(), "mem://"+mq.NewID()
		join := func() (*halving, *mq.Client, mq.TxProducer) {
			broker := &halving{}
			client, err := mq.OpenDriver(ctx, broker, url)
			must(err)
			producer, err := client.TxProducer(ctx, "p", func(_ context.Context, p *mq.Prepared) (mq.TxState, error) {
				t.Errorf("the checker was asked about %s", p.Body)
				return mq.TxRollback, nil
			})
			must(err)
			return broker, client, producer
		}
		broker, client, producer := join()
		var halves []*driver.Outgoing
		for _, work := range []time.Duration{0, time.Second} {
			msg := driver.Message{Body: []byte("work of " + work.String()), Timestamp: time.Now()}
			tx, err := producer.Prepare(ctx, "t", mq.Message{Body: msg.Body})
			must(err)
			time.Sleep(work)
			must(tx.Rollback(ctx, "declined"))
			msg.ID = tx.ID()
			halves = append(halves, &driver.Outgoing{To: driver.Address{Topic: "t"}, Message: msg})
		}
		for range 2 {
			for _, half := range halves {
				must(broker.adopt(ctx, half))
			}
			time.Sleep(40 * time.Second)
			must(client.Shutdown(ctx))
			broker, client, _ = join()
		}
		time.Sleep(time.Hour)
		must(client.Close())
	})
}

// halfHeard is mem, with the notices of one member partly out of reach.
type halfHeard struct {
	distant
	notices driver.Inbox
}

func (h *halfHeard) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	_, err := h.distant.Open(ctx, cfg)
	return h, err
}

func (h *halfHeard) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	if intake.Mode == driver.Private {
		h.notices = inbox
	}
	return h.Conn.Receive(ctx, intake, inbox)
}

func TestMemberThatMayMissNoticesChecksLater(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		broker := &halfHeard{}
		client, err := mq.OpenDriver(t.Context(), broker, r.url, mq.WithLogger(quiet))
		r.ok(err)
		defer func() { r.ok(client.Close()) }()
		producer, err := client.TxProducer(t.Context(), "shop", func(_ context.Context, p *mq.Prepared) (mq.TxState, error) {
			r.note(p.ID)
			return mq.TxRollback, nil
		}, mq.WithCheckAfter(5*time.Second))
		r.ok(err)
		broker.notices.Degraded(mq.ErrUnavailable)
		_, err = producer.Prepare(t.Context(), "jobs", mq.Message{ID: "a"})
		r.ok(err)
		r.same(r.after(30 * time.Second))
		r.same(r.after(time.Minute), "a")
	})
}

// refusing is mem whose topic "jobs" has a full group, and whose dead letters are slow to store.
type refusing struct{ counting }

func (c *refusing) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	_, err := c.counting.Open(ctx, cfg)
	return c, err
}

func (c *refusing) Publish(ctx context.Context, batch []*driver.Outgoing) {
	for _, out := range batch {
		if out.To.Topic == mq.ParkedTopic("shop") {
			time.Sleep(10 * time.Second)
		}
	}
	c.Conn.Publish(ctx, batch)
	for _, out := range batch {
		if out.To.Topic == "jobs" {
			out.Err = mq.ErrRejected
		}
	}
}

func TestRefusedCommitIsParkedOnceThoughItsCheckComesMeanwhile(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		client, err := mq.OpenDriver(t.Context(), &refusing{}, r.url, mq.WithLogger(quiet))
		r.ok(err)
		defer func() { r.ok(client.Close()) }()
		check := func(context.Context, *mq.Prepared) (mq.TxState, error) { return mq.TxCommit, nil }
		producer, err := client.TxProducer(t.Context(), "shop", check, mq.WithCheckAfter(time.Second))
		r.ok(err)
		_, err = producer.Send(t.Context(), "jobs", mq.Message{ID: "a"}, func(context.Context, string) error { return nil })
		r.ok(err)
		r.after(time.Hour)
		for d, err := range r.DeadLetters(t.Context(), mq.ParkedTopic("shop"), "any") {
			r.ok(err)
			r.note(d.ID)
		}
		r.same(r.after(0), "a")
	})
}
