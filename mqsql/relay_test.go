package mqsql_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqsql"
	_ "github.com/mq/mq/nsq"
)

func TestRelaysKeepOrderAndRepeatNothingAsTheyComeAndGo(t *testing.T) {
	on(t, dialects, func(r *rig) {
		const keys, each = 4, 120
		var unconfirmed sync.Map
		p := &recorder{before: func(_ context.Context, msg mq.Message) error {
			if _, overlaps := unconfirmed.LoadOrStore(msg.Key, true); overlaps {
				r.Errorf("%s was sent before the confirm of its key's last message", msg.ID)
			}
			defer unconfirmed.Delete(msg.Key)
			time.Sleep(time.Millisecond) // the broker's latency
			return nil
		}}
		var stops []func()
		for step := range 4 {
			for _, stop := range stops {
				stop()
			}
			stops = []func(){r.relay(r.store, p), r.relay(r.open(), p)}
			for key := range keys {
				msgs, _ := series(fmt.Sprint(key), each)
				r.enqueue("orders", msgs[step*each/4:][:each/4]...)
			}
			r.eventually("the relays are at work", func() bool { return len(p.messages()) > step*keys*each/4 })
		}
		r.awaitOutbox(0)
		for key := range keys {
			_, ids := series(fmt.Sprint(key), each)
			r.wantIDs(p, fmt.Sprint(key), ids...)
		}
	})
}

func TestALateCommitIsNeitherSkippedNorWaitedFor(t *testing.T) {
	on(t, servers, func(r *rig) {
		r.enqueue("orders", mq.Message{ID: "before"}, mq.Message{ID: "refused once", Key: "held"})
		slow := r.begin()
		_, err := r.store.Enqueue(r.Context(), slow, "orders", mq.Message{ID: "late", Key: "slow"})
		r.must(err)
		for _, key := range []string{"quick", "held"} {
			msgs, _ := series(key, 50)
			r.enqueue("orders", msgs...)
		}

		var refused atomic.Bool
		p := &recorder{before: func(_ context.Context, msg mq.Message) error {
			if msg.Key == "held" && !refused.Swap(true) {
				return mq.ErrDenied
			}
			return nil
		}}
		r.relay(r.store, p)
		r.awaitOutbox(0)
		r.wantIDs(p, "slow")
		r.must(slow.Commit())
		r.awaitOutbox(0)
		r.wantIDs(p, "slow", "late")
	})
}

func TestABacklogDoesNotShutOutOtherKeys(t *testing.T) {
	on(t, dialects, func(r *rig) {
		first, firstIDs := series("first", 1050)
		second, secondIDs := series("second", 1050)
		r.enqueue("orders", slices.Concat(first, second, []mq.Message{{ID: "keyed", Key: "k"}, {ID: "keyless"}})...)

		// The backlogs stand still until the last two are through.
		var others sync.WaitGroup
		others.Add(2)
		through := make(chan struct{})
		go func() { others.Wait(); close(through) }()
		p := &recorder{before: func(ctx context.Context, msg mq.Message) error {
			if strings.HasPrefix(msg.ID, "key") {
				others.Done()
			}
			select {
			case <-through:
			case <-ctx.Done():
			}
			return ctx.Err()
		}}
		r.relay(r.store, p)
		r.awaitOutbox(0)
		r.wantIDs(p, "first", firstIDs...)
		r.wantIDs(p, "second", secondIDs...)
	})
}

func TestARefusedMessageHoldsItsKeyAlone(t *testing.T) {
	on(t, dialects, func(r *rig) {
		var mended atomic.Bool
		var tries atomic.Int64
		p := &recorder{before: func(_ context.Context, msg mq.Message) error {
			if msg.Tag == "bad" && !mended.Load() {
				tries.Add(1)
				return fmt.Errorf("%w: \x00%s", mq.ErrDenied, strings.Repeat("é", 1000))
			}
			return nil
		}}
		held, ids := series("held", 1100) // more than a batch
		held[1].Tag = "bad"
		r.enqueue("orders", held...)
		r.enqueue("orders", mq.Message{ID: "bad", Tag: "bad"}, mq.Message{ID: "keyless"}, mq.Message{ID: "free", Key: "other"})
		r.enqueue("refunds", mq.Message{ID: "other topic", Key: "held"})
		started := time.Now()
		r.relay(r.store, p)
		r.awaitOutbox(1100)
		r.eventually("the rest are held", func() bool { return r.count("mq_outbox WHERE hold = 0") == 0 })
		unheld := p.ids("held") // two topics have no order between them
		if want := []string{ids[0], "other topic"}; !slices.Equal(slices.Sorted(slices.Values(unheld)), want) {
			r.Errorf("published %v, want %v", unheld, want)
		}
		r.wantIDs(p, "", "keyless")
		r.wantIDs(p, "other", "free")

		stuck, err := r.store.Stuck(r.Context(), 10)
		r.must(err)
		if len(stuck) != 2 || stuck[0].ID != ids[1] || stuck[1].ID != "bad" || stuck[0].Attempts < 1 ||
			!strings.Contains(stuck[0].Error, "denied") || len(stuck[0].Error) > 1024 || stuck[0].RetryAt.Before(started) {
			r.Errorf("Stuck = %+v", stuck)
		}
		if backlog, err := r.store.Backlog(r.Context()); err != nil || backlog.Messages != 1100 || backlog.Held != 1100 || backlog.Age <= 0 {
			r.Errorf("Backlog = %+v, %v", backlog, err)
		}
		if tries, most := tries.Load(), 2*(1+int64(time.Since(started)/time.Second)); tries > most {
			r.Errorf("the two were tried %d times, want at most %d", tries, most)
		}

		mended.Store(true)
		r.awaitOutbox(0)
		r.wantIDs(p, "held", append(unheld, ids[1:]...)...)
		r.wantCount("mq_holds", 0)
	})
}

func TestDiscardFreesAKeyFromAMessageThatIsTooLarge(t *testing.T) {
	on(t, dialects, func(r *rig) {
		client, topic := r.client(testbroker.URL(r, testbroker.NSQ)), "outbox-"+mq.NewID()
		deliveries := r.subscribe(client, topic)
		r.enqueue(topic, mq.Message{Key: "k", Body: make([]byte, client.Capabilities().MaxMessageSize+1)}, mq.Message{ID: "next", Key: "k"})
		r.relay(r.store, client)
		r.eventually("both are held", func() bool { return r.count("mq_outbox WHERE hold > 0") == 2 })

		stuck, err := r.store.Stuck(r.Context(), 10)
		if err != nil || len(stuck) != 1 || !strings.Contains(stuck[0].Error, "too large") {
			r.Fatalf("Stuck = %+v, %v", stuck, err)
		}
		if err := r.store.Discard(r.Context(), stuck[0].Seq+1); !errors.Is(err, mq.ErrInvalid) {
			r.Errorf("Discard of a message that only waits: %v", err)
		}
		r.must(r.store.Discard(r.Context(), stuck[0].Seq))
		if d := receive(r, deliveries); d.ID != "next" {
			r.Errorf("delivered %s", d.ID)
		}
	})
}

func TestRowsMayBeEditedByHand(t *testing.T) {
	on(t, dialects, func(r *rig) {
		r.enqueue("orders", mq.Message{Key: "k"}, mq.Message{ID: "next", Key: "k"}, mq.Message{})
		r.exec("UPDATE @.mq_outbox SET headers = 'not JSON' WHERE seq <> 2")
		p := &recorder{}
		r.relay(r.open(mqsql.WithRelayLease(time.Second)), p)
		r.eventually("all are held", func() bool { return r.count("mq_outbox WHERE hold > 0") == 3 })
		r.exec("UPDATE @.mq_holds SET retry_at = retry_at + 86400000")
		r.exec("DELETE FROM @.mq_outbox WHERE seq <> 2")
		r.awaitOutbox(0)
		r.wantIDs(p, "k", "next")
		r.eventually("the holds are gone", func() bool { return r.count("mq_holds") == 0 })
	})
}

func TestABrokerOutageCostsNoAttempts(t *testing.T) {
	on(t, dialects, func(r *rig) {
		var back atomic.Bool
		p := &recorder{before: func(context.Context, mq.Message) error {
			if back.Load() {
				return nil
			}
			return mq.ErrUnavailable
		}}
		msgs, ids := series("k", 5)
		r.enqueue("orders", msgs...)
		r.relay(r.store, p)
		r.eventually("it has been tried", func() bool { return r.count("mq_holds WHERE attempts = 0") == 1 })
		back.Store(true)
		r.awaitOutbox(0)
		r.wantIDs(p, "k", ids...)
	})
}

// logged is a log that a test can wait for.
type logged chan string

func (l logged) Write(line []byte) (int, error) {
	select {
	case l <- string(line):
	default:
	}
	return len(line), nil
}

func (r *rig) logging(opts ...mqsql.Option) (*mqsql.Store, logged) {
	log := make(logged, 100)
	return r.open(append(opts, mqsql.WithLogger(slog.New(slog.NewTextHandler(log, nil))))...), log
}

// relayUntilSending has a relay send the message "1", which stays unconfirmed until confirm.
func (r *rig) relayUntilSending(store *mqsql.Store) (p *recorder, confirm func()) {
	sending, proceed := make(chan bool, 10), make(chan struct{})
	p = &recorder{before: func(context.Context, mq.Message) error {
		sending <- true
		<-proceed
		return nil
	}}
	r.enqueue("orders", mq.Message{ID: "1"})
	r.relay(store, p)
	receive(r, sending)
	return p, func() { close(proceed) }
}

func TestADatabaseFaultRepeatsNoMessage(t *testing.T) {
	on(t, dialects, func(r *rig) {
		store, log := r.logging()
		p, confirm := r.relayUntilSending(store)
		r.exec("ALTER TABLE @.mq_outbox RENAME COLUMN seq TO away")
		confirm()
		if line := receive(r, log); !strings.Contains(line, "cannot use the database") {
			r.Errorf("logged %s", line)
		}
		r.exec("ALTER TABLE @.mq_outbox RENAME COLUMN away TO seq")
		r.awaitOutbox(0)
		r.wantIDs(p, "", "1")
	})
}

func TestADeposedRelayRecordsNothingAndTakesOverAgain(t *testing.T) {
	on(t, dialects, func(r *rig) {
		store, log := r.logging(mqsql.WithRelayLease(time.Second))
		p, confirm := r.relayUntilSending(store)

		// As if it had been frozen, and its successor had then died.
		r.exec("UPDATE @.mq_state SET relay = 'successor', relay_until = relay_until + 3600000")
		confirm()
		if line := receive(r, log); !strings.Contains(line, "taken over") {
			r.Errorf("logged %s", line)
		}
		r.wantCount("mq_outbox", 1)
		r.exec("UPDATE @.mq_state SET relay_until = relay_until - 3600000")
		r.awaitOutbox(0)
		r.wantIDs(p, "", "1", "1")
	})
}

func TestARelayKeepsItsLeaseAndStopsWhileTheBrokerHangs(t *testing.T) {
	on(t, dialects, func(r *rig) {
		r.enqueue("orders", mq.Message{ID: "1"})
		sending := make(chan bool, 10)
		stop := r.relay(r.open(mqsql.WithRelayLease(time.Second)), &recorder{before: func(ctx context.Context, _ mq.Message) error {
			sending <- true
			<-ctx.Done()
			return ctx.Err()
		}})
		receive(r, sending)
		r.eventually("it has renewed its lease", func() bool { return r.count("mq_state WHERE relay_beats > 2") == 1 })
		stop()
		r.wantCount("mq_outbox WHERE hold = 0", 1)
		r.wantCount("mq_state WHERE relay_until = 0", 1)
	})
}

func TestRelayEndsWithItsClient(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		client := r.memClient()
		r.must(client.Close())
		r.enqueue("orders", mq.Message{})
		if err := r.store.Relay(r.Context(), client); !errors.Is(err, mq.ErrClosed) {
			r.Errorf("Relay = %v, want ErrClosed", err)
		}
		r.wantCount("mq_outbox WHERE hold = 0", 1)
	})
}
