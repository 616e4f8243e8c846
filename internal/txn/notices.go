package txn

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// Decisions are gathered into one notice. Nobody waits for it: the messages themselves
// have been published already. Every member reads every notice, so the more members
// there are, the fewer each sends.
const (
	noticeDelay    = 20 * time.Millisecond // for each member
	maxNoticeDelay = holdHalf * 2 / 5
)

// notice is what a member broadcasts to its producer group, as JSON. The lists
// hold the keys of transactions.
type notice struct {
	From string `json:"from"`
	// Hello comes from a new member, and asks for all decisions again.
	Hello   bool     `json:"hello,omitempty"`
	Decided []string `json:"decided,omitempty"`
	Retired []string `json:"retired,omitempty"`
	// Committed and Aborted were resolved by the sender's checker.
	Committed []string `json:"committed,omitempty"`
	Aborted   []string `json:"aborted,omitempty"`
}

// handover is the JSON body under [stored.TxHandover]: for each decision, the seconds
// that it has left of its decisionLife.
type handover map[string]int

// notifier is the part of a decisionSet that talks to the other members.
type notifier struct {
	member string
	inbox  *consume.Subscription
	wake   chan struct{}
	stop   context.CancelFunc
	ended  chan struct{}
}

func (ds *decisionSet) start(ctx context.Context) (err error) {
	t := ds.producer
	cfg := consume.NewConfig(stored.Notices(t.Group), ds.handleNotice)
	cfg.Mode, cfg.Concurrency, cfg.MaxInFlight = driver.Private, 1, consume.WithinWindow(t.Caps, 256)
	if ds.inbox, err = t.Subscribe(ctx, cfg); err != nil {
		return err
	}
	var open context.Context
	open, ds.stop = context.WithCancel(t.life)
	ds.ended = make(chan struct{})
	go ds.announceUntil(open)
	// The queue of a member that has just died may refuse it; the others have it then.
	if err := ds.broadcast(ctx, notice{Hello: true}); !errors.Is(err, driver.ErrRejected) {
		return err
	}
	return nil
}

func (ds *decisionSet) handleNotice(_ *consume.Attempt, d *driver.Message) consume.Outcome {
	var n notice
	if json.Unmarshal(d.Body, &n) == nil && n.From != ds.member {
		ds.receive(&n)
	}
	return consume.Outcome{}
}

func (ds *decisionSet) announceUntil(open context.Context) {
	defer close(ds.ended)
	reminders := time.NewTicker(reminderEvery)
	defer reminders.Stop()
	for {
		select {
		case <-open.Done():
			return
		case <-reminders.C:
			ds.producer.forgetAbandoned()
			ds.producer.checks.forgetOld()
			ds.mu.Lock()
			ds.remindLocked()
			ds.mu.Unlock()
		case <-ds.wake:
			if backoff.Sleep(open, ds.noticeDelay()) != nil {
				return
			}
			// The publisher logs an outage, and the reminders make up for a lost notice.
			_ = ds.broadcast(ds.producer.life, ds.takeNotice())
		}
	}
}

func (ds *decisionSet) noticeDelay() time.Duration {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	maps.DeleteFunc(ds.heardAt, func(_ string, at time.Time) bool { return time.Since(at) > holdHalf })
	return min(noticeDelay*time.Duration(max(len(ds.heardAt), 1)), maxNoticeDelay)
}

// broadcast sends n in as many parts as its size calls for.
func (ds *decisionSet) broadcast(ctx context.Context, n notice) error {
	to := driver.Address{Topic: stored.Notices(ds.producer.Group).Topic}
	for n.Hello || len(n.Decided)+len(n.Retired)+len(n.Committed)+len(n.Aborted) > 0 {
		room := ds.keysPerMessage()
		cut := func(keys *[]string) (part []string) {
			count := min(room, len(*keys))
			part, *keys, room = (*keys)[:count], (*keys)[count:], room-count
			return part
		}
		part := notice{ds.member, n.Hello, cut(&n.Decided), cut(&n.Retired), cut(&n.Committed), cut(&n.Aborted)}
		n.Hello = false
		body, err := json.Marshal(part)
		if err == nil {
			err = ds.publish(ctx, to, nil, body)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (ds *decisionSet) keysPerMessage() int {
	const roomPerKey = 512
	return max(min(ds.producer.Publisher.MaxSize()/roomPerKey, 2000), 1)
}

func (ds *decisionSet) publish(ctx context.Context, to driver.Address, headers map[string]string, body []byte) error {
	msg := driver.Message{ID: stored.NewID(), Headers: headers, Body: body, Timestamp: time.Now()}
	return ds.producer.Publisher.Copy(ctx, &driver.Outgoing{Message: msg, To: to})
}

// close sends the last news, and hands over what this member still answers for.
func (ds *decisionSet) close(ctx context.Context) error {
	if ds.inbox == nil {
		return nil
	}
	ds.stop()
	if wait.For(ctx, ds.ended) != nil {
		ds.producer.end()
		<-ds.ended
	}
	_ = ds.broadcast(ctx, ds.takeNotice())
	err := ds.inbox.Shutdown(ctx)

	ds.mu.Lock()
	decisions := maps.Clone(ds.byKey)
	ds.mu.Unlock()
	maps.DeleteFunc(decisions, func(_ string, d decision) bool { return !d.own })
	for keys := range slices.Chunk(slices.Collect(maps.Keys(decisions)), ds.keysPerMessage()) {
		part := handover{}
		for _, key := range keys {
			part[key] = int(time.Until(decisions[key].expires).Seconds())
		}
		body, failure := json.Marshal(part)
		if failure == nil {
			failure = ds.publish(ctx, ds.producer.queue, map[string]string{stored.TxHandover: "1"}, body)
		}
		if failure != nil {
			return errors.Join(err, fmt.Errorf("mq: decided transactions are left to the checker: %w", failure))
		}
	}
	return err
}

// inherit takes over the decisions of a member that has left.
func (ds *decisionSet) inherit(body []byte) error {
	var decisions handover
	if err := json.Unmarshal(body, &decisions); err != nil {
		return fmt.Errorf("unreadable hand-over: %w", err)
	}
	ds.mu.Lock()
	defer ds.mu.Unlock()
	for key, seconds := range decisions {
		ds.takeOnLocked(key, time.Duration(seconds)*time.Second)
	}
	return nil
}
