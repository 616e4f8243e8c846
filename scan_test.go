package mq_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mem"
)

// mortal is a stub that counts two messages in every group until they are taken, and can go down.
type mortal struct {
	*stub
	down  atomic.Bool
	taken atomic.Int64
}

func (m *mortal) Open(context.Context, driver.Config) (driver.Conn, error) { return m, nil }
func (m *mortal) Groups(context.Context, string) ([]string, error)         { return nil, mq.ErrUnsupported }

func (m *mortal) Stats(context.Context, driver.Address) (driver.Stats, error) {
	return driver.Stats{Ready: 2 - m.taken.Load()}, nil
}

func (m *mortal) Ping(context.Context) error {
	if m.down.Load() {
		return mq.ErrUnavailable
	}
	return nil
}

func (m *mortal) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	if err := m.Ping(ctx); err != nil {
		return nil, err
	}
	return m.stub.Receive(ctx, intake, inbox)
}

func (m *mortal) handOver(id string) {
	m.taken.Add(1)
	m.deliver(driver.Message{ID: id})
}

func (m *mortal) crash() {
	m.down.Store(true)
	m.current().Fail(mq.ErrUnavailable)
}

func (m *mortal) restart() {
	m.crash()
	time.Sleep(100 * time.Millisecond)
	m.down.Store(false)
}

func TestAScanDoesNotTakeAnOutageForTheEnd(t *testing.T) {
	for name, c := range map[string]struct {
		midway func(*mortal)
		moved  int
		want   error
	}{
		"another member took the rest": {func(m *mortal) { m.taken.Add(1) }, 1, nil},
		"slow":                         {func(m *mortal) { time.Sleep(20 * time.Second); m.handOver("2") }, 2, nil},
		"keeps the rest":               {func(*mortal) {}, 1, mq.ErrUnavailable},
		"down":                         {(*mortal).crash, 1, mq.ErrUnavailable},
		"silent":                       {func(m *mortal) { m.down.Store(true) }, 1, mq.ErrUnavailable},
		"back without the rest":        {(*mortal).restart, 1, mq.ErrUnavailable},
		"back with the rest": {func(m *mortal) {
			m.restart()
			time.Sleep(time.Second)
			m.handOver("2")
		}, 2, nil},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				source := &mortal{stub: &stub{caps: driver.Capabilities{MaxSize: 1 << 20}}}
				from, err := mq.OpenDriver(t.Context(), source, "stub://", mq.WithLogger(quiet))
				r.ok(err)
				defer func() { r.ok(from.Close()) }()
				time.AfterFunc(time.Second, func() {
					source.handOver("1")
					time.Sleep(time.Second)
					c.midway(source)
				})
				moved, err := from.Move(t.Context(), r.Client, "jobs", "workers")
				if r.fails(err, c.want); moved != c.moved {
					t.Errorf("moved %d, want %d", moved, c.moved)
				}
			})
		})
	}
}

// elsewhere returns a client on another broker.
func (r *rig) elsewhere() *mq.Client { return (&rig{t: r.t, url: "mem://" + mq.NewID()}).open() }

func TestMoveRefusesAnUnknownGroup(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.ok(r.EnsureGroup(t.Context(), "jobs", "workers"))
		_, err := r.Move(t.Context(), r.elsewhere(), "jobs", "wrokers")
		r.fails(err, mq.ErrInvalid)
		_, err = r.Move(t.Context(), r.elsewhere(), mq.DeadLetterTopic("jobs", "workers"), "workers")
		r.ok(err)
	})
}

// unlisted is a stub that cannot list its groups, and counts no message in any.
type unlisted struct{ mortal }

func (u *unlisted) Open(context.Context, driver.Config) (driver.Conn, error) { return u, nil }

func (u *unlisted) Stats(ctx context.Context, _ driver.Address) (driver.Stats, error) {
	return driver.Stats{}, u.Ping(ctx)
}

func TestFollowingJoinsNoGroupThatMayNotExist(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		source := &unlisted{mortal{stub: &stub{caps: driver.Capabilities{MaxSize: 1 << 20}}}}
		from, err := mq.OpenDriver(t.Context(), source, "stub://", mq.WithLogger(quiet))
		r.ok(err)
		defer func() { r.ok(from.Close()) }()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		time.AfterFunc(time.Second, func() { source.down.Store(true) })
		_, err = from.Move(ctx, r.Client, "jobs", "wrokers", mq.MoveFollow())
		if r.fails(err, context.DeadlineExceeded); source.current() != nil {
			t.Error("it subscribed, which creates the group")
		}
	})
}

func TestMoveKeepsTheOrderOfAnOrderedGroup(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		from := r.elsewhere()
		noting := mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error { r.note(d.ID); return nil })
		r.ok(r.started(from.Subscribe(t.Context(), "jobs", "workers", noting, mq.WithOrdering())).Shutdown(t.Context()))
		var ids []string
		for i := range 300 {
			id, err := from.Publish(t.Context(), "jobs", mq.Message{ID: fmt.Sprint(i), Key: "k"})
			r.ok(err)
			ids = append(ids, id)
		}
		r.started(r.Subscribe(t.Context(), "jobs", "workers", noting, mq.WithOrdering()))
		_, err := from.Move(t.Context(), r.Client, "jobs", "workers")
		r.ok(err)
		r.same(r.after(0), ids...)
	})
}

// A broker may deliver a kept message again, and another host's clock may be ahead.
func TestListingIsTrueWhateverTheClocksAndRepeats(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		source := &mortal{stub: &stub{caps: driver.Capabilities{MaxSize: 1 << 20}}}
		from, err := mq.OpenDriver(t.Context(), source, "stub://", mq.WithLogger(quiet))
		r.ok(err)
		defer func() { r.ok(from.Close()) }()
		ahead := map[string]string{"mq-dead-at": time.Now().Add(time.Hour).Format(time.RFC3339Nano)}
		first := driver.Message{ID: "1", Timestamp: time.Now()}
		time.AfterFunc(time.Second, func() {
			source.taken.Store(2)
			source.deliver(first, first, driver.Message{ID: "2", Headers: ahead})
		})
		var listed []string
		for d, err := range from.DeadLetters(t.Context(), "jobs", "workers") {
			r.ok(err)
			listed = append(listed, d.ID)
		}
		r.same(listed, "1", "2")
	})
}

func TestManyDeadLettersAreListedOnceEachAndFewAreHeld(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		const letters = 15_000
		sub := r.started(r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
			return mq.Permanent(errors.New("bad"))
		})))
		_, err := r.PublishBatch(t.Context(), "jobs", make([]mq.Message, letters))
		r.ok(err)
		r.after(time.Second)
		r.ok(sub.Shutdown(t.Context()))

		client, _ := r.distant(20 * time.Millisecond) // which cannot browse
		listed := map[string]int{}
		for d, err := range client.DeadLetters(t.Context(), "jobs", "workers") {
			r.ok(err)
			if listed[d.ID]++; listed[d.ID] > 1 {
				t.Fatalf("%s was listed again", d.ID)
			}
			if len(listed) == letters {
				stats, err := r.Stats(t.Context(), mq.DeadLetterTopic("jobs", "workers"))
				if r.ok(err); stats[0].InFlight > 13_000 {
					t.Errorf("%d are held", stats[0].InFlight)
				}
			}
		}
		if kept := len(r.dead()); len(listed) != letters || kept != letters {
			t.Errorf("%d were listed and %d kept, of %d", len(listed), kept, letters)
		}
	})
}

func TestGroupMovesToANewName(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.ok(r.EnsureGroup(t.Context(), "jobs", "workers"))
		r.send("a", "b")
		moved, err := r.Move(t.Context(), r.Client, "jobs", "workers", mq.MoveToGroup("renamed"))
		r.ok(err)
		found, err := r.Peek(t.Context(), "jobs", "renamed", 5)
		if r.ok(err); moved != 2 || len(found) != 2 {
			t.Errorf("%d were moved, and %d arrived", moved, len(found))
		}
	})
}

// deadLetter has n messages of one key rejected, in the order of their IDs.
func (r *rig) deadLetter(n int) (ids []string) {
	sub := r.started(r.Subscribe(r.t.Context(), "jobs", "workers", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
		return mq.Permanent(errors.New("bad"))
	}), mq.WithOrdering()))
	for i := range n {
		id, err := r.Publish(r.t.Context(), "jobs", mq.Message{ID: fmt.Sprint(i), Key: "k"})
		r.ok(err)
		ids = append(ids, id)
	}
	r.after(time.Second)
	r.ok(sub.Shutdown(r.t.Context()))
	return ids
}

func (r *rig) peek(client *mq.Client, n int) (ids []string) {
	waiting, err := client.Peek(r.t.Context(), "jobs", "workers", n)
	r.ok(err)
	for _, d := range waiting {
		ids = append(ids, d.ID)
	}
	return ids
}

func TestRedriveKeepsTheOrderOfAKey(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		ids := r.deadLetter(1000)
		client, _ := r.distant(time.Millisecond)
		_, err := client.Redrive(t.Context(), "jobs", "workers")
		r.ok(err)
		if !slices.Equal(r.peek(r.Client, len(ids)), ids) {
			t.Error("they came back in another order")
		}
	})
}

func TestRedriveTakesNoMoreOnceItHasEnded(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.deadLetter(200)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		n, err := r.Discard(ctx, "jobs", "workers", mq.RedriveIf(func(*mq.Delivery) bool { runtime.Gosched(); cancel(); return true }))
		if r.fails(err, context.Canceled); n != 1 {
			t.Errorf("%d were discarded", n)
		}

		edits := 0
		n, err = r.Redrive(t.Context(), "jobs", "workers", mq.RedriveEdit(func(*mq.Message) error {
			if runtime.Gosched(); edits == 0 {
				edits++
				return mq.ErrTooLarge
			}
			return nil
		}))
		if r.fails(err, mq.ErrTooLarge); n != 0 {
			t.Errorf("%d were redriven after the error", n)
		}
	})
}

func TestRedriveSurvivesAReportThatPanics(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		ids := r.deadLetter(1)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		n, err := r.Redrive(ctx, "jobs", "workers", mq.RedriveEach(func(string) { panic("oops") }))
		if n != 1 || !strings.Contains(fmt.Sprint(err), "oops") {
			t.Errorf("Redrive = %d, %v", n, err)
		}
		r.same(r.peek(r.Client, 10), ids...)
	})
}

func TestPeekWithoutBrowsingShowsAllOfAKeyAndOfAnID(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.deadLetter(0)
		_, err := r.PublishBatch(t.Context(), "jobs", []mq.Message{
			{ID: "a", Key: "k"}, {ID: "b", Key: "k", Body: []byte("paid")}, {ID: "b", Key: "k", Body: []byte("sent")},
		})
		r.ok(err)
		client, err := mq.OpenDriver(t.Context(), &counting{}, r.url, mq.WithLogger(quiet))
		r.ok(err)
		defer func() { r.ok(client.Close()) }()
		r.same(r.peek(client, 10), "a", "b", "b")
	})
}

// counting is mem that can count and cannot browse.
type counting struct {
	driver.Conn
	driver.Inspector
}

func (*counting) Keys() []string { return nil }

func (c *counting) Open(ctx context.Context, cfg driver.Config) (_ driver.Conn, err error) {
	c.Conn, err = mem.Driver.Open(ctx, cfg)
	c.Inspector, _ = c.Conn.(driver.Inspector)
	return c, err
}
