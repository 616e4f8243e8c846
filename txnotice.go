package mq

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
)

// noticeDelay gathers decisions into one notice. Nobody waits for it: the
// messages themselves have been published already.
const noticeDelay = 20 * time.Millisecond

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

// handover is the JSON body under headerTxHandover: for each decision, the seconds
// that it has left of its decisionLife.
type handover map[string]int

// noticeboard is the part of a ledger that talks to the other members.
type noticeboard struct {
	member string
	inbox  *subscription
	wake   chan struct{}
	stop   context.CancelFunc
	ended  chan struct{}
}

func (l *ledger) start(ctx context.Context) (err error) {
	t, settings := l.producer, internalSettings()
	settings.mode, settings.concurrency, settings.maxInFlight = driver.Private, 1, withinWindow(t.client.caps, 256)
	if l.inbox, err = t.client.subscribe(ctx, noticesOf(t.group), txGroup, HandlerFunc(l.handleNotice), settings); err != nil {
		return err
	}
	var open context.Context
	open, l.stop = context.WithCancel(t.life)
	l.ended = make(chan struct{})
	go l.announceUntil(open)
	// The queue of a member that has just died may refuse it; the others have it then.
	if err := l.broadcast(ctx, notice{Hello: true}); !errors.Is(err, ErrRejected) {
		return err
	}
	return nil
}

func (l *ledger) handleNotice(_ context.Context, d *Delivery) error {
	var n notice
	if json.Unmarshal(d.Body, &n) == nil && n.From != l.member {
		l.hear(&n)
	}
	return nil
}

func (l *ledger) announceUntil(open context.Context) {
	defer close(l.ended)
	reminders := time.NewTicker(reminderEvery)
	defer reminders.Stop()
	for {
		select {
		case <-open.Done():
			return
		case <-reminders.C:
			l.producer.forgetAbandoned()
			l.producer.checks.forgetOld()
			l.mu.Lock()
			l.remind()
			l.mu.Unlock()
		case <-l.wake:
			if backoff.Sleep(open, noticeDelay) != nil {
				return
			}
			// The publisher logs an outage, and the reminders make up for a lost notice.
			_ = l.broadcast(l.producer.life, l.takeNews())
		}
	}
}

// broadcast sends n in as many parts as its size calls for.
func (l *ledger) broadcast(ctx context.Context, n notice) error {
	to := driver.Address{Topic: noticesOf(l.producer.group).Topic}
	for n.Hello || len(n.Decided)+len(n.Retired)+len(n.Committed)+len(n.Aborted) > 0 {
		room := l.keysPerMessage()
		cut := func(keys *[]string) (part []string) {
			count := min(room, len(*keys))
			part, *keys, room = (*keys)[:count], (*keys)[count:], room-count
			return part
		}
		part := notice{l.member, n.Hello, cut(&n.Decided), cut(&n.Retired), cut(&n.Committed), cut(&n.Aborted)}
		n.Hello = false
		body, err := json.Marshal(part)
		if err == nil {
			err = l.publish(ctx, to, nil, body)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *ledger) keysPerMessage() int {
	return max(min(l.producer.client.maxMessageSize()/(2*MaxFieldSize), 2000), 1)
}

func (l *ledger) publish(ctx context.Context, to driver.Address, headers map[string]string, body []byte) error {
	msg := driver.Message{ID: NewID(), Headers: headers, Body: body, Timestamp: time.Now()}
	if err := l.producer.client.publisher.publish(ctx, &driver.Outgoing{Message: msg, To: to}); !wasStored(err) {
		return err
	}
	return nil
}

// close sends the last news, and hands over what this member still answers for.
func (l *ledger) close(ctx context.Context) error {
	if l.inbox == nil {
		return nil
	}
	l.stop()
	if await(ctx, l.ended) != nil {
		l.producer.end()
		<-l.ended
	}
	_ = l.broadcast(ctx, l.takeNews())
	err := l.inbox.Shutdown(ctx)

	l.mu.Lock()
	decisions := maps.Clone(l.decisions)
	l.mu.Unlock()
	maps.DeleteFunc(decisions, func(_ string, d decision) bool { return !d.own })
	for keys := range slices.Chunk(slices.Collect(maps.Keys(decisions)), l.keysPerMessage()) {
		part := handover{}
		for _, key := range keys {
			part[key] = int(time.Until(decisions[key].expires).Seconds())
		}
		body, failure := json.Marshal(part)
		if failure == nil {
			failure = l.publish(ctx, l.producer.queue, map[string]string{headerTxHandover: "1"}, body)
		}
		if failure != nil {
			return errors.Join(err, fmt.Errorf("mq: decided transactions are left to the checker: %w", failure))
		}
	}
	return err
}

// inherit takes over the decisions of a member that has left.
func (l *ledger) inherit(body []byte) error {
	var decisions handover
	if err := json.Unmarshal(body, &decisions); err != nil {
		return Permanent(fmt.Errorf("unreadable hand-over: %w", err))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for key, seconds := range decisions {
		l.takeOn(key, time.Duration(seconds)*time.Second)
	}
	return nil
}
