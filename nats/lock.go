package nats

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// lockPoll is how often a member reads the lock, and its owner saves its progress.
const lockPoll = 500 * time.Millisecond

// lock lets one member of an ordered group work while the others stand by. It is the last
// message of a subject, which the server replaces only for a writer that has read it.
//
// The owner is named by an inbox that answers. Another member takes over when that inbox
// has gone with its connection, or has been silent for the lease. An owner that has not
// been able to read the lock for as long stops by itself.
type lock struct {
	*receiver
	name      string
	inbox     *natsgo.Subscription
	confirmed time.Time // when this member last knew that it was the owner, or that another lived
	next      driver.Source
}

type lockState struct {
	Owner    string     `json:"owner,omitempty"`
	Progress []progress `json:"progress"`

	revision uint64
	text     []byte
}

func (l *lock) run(ctx context.Context) {
	var err error
	if l.inbox, err = l.socket.Subscribe(l.name, func(m *natsgo.Msg) { _ = m.Respond(nil) }); err != nil {
		return
	}
	for l.confirmed = time.Now(); ctx.Err() == nil; _ = driverkit.Sleep(ctx, lockPoll) {
		err := l.step(ctx)
		if errors.Is(err, driver.ErrNotFound) || errors.Is(err, driver.ErrDenied) {
			l.tell(func(inbox driver.Inbox) { inbox.Fail(err) })
			return
		}
		if ctx.Err() == nil && time.Since(l.confirmed) > l.lease {
			l.standBy()
		}
	}
}

func (l *lock) step(ctx context.Context) error {
	began := time.Now()
	state, err := l.read(ctx)
	switch working := len(l.currentSources()) > 0; {
	case err != nil:
		return err
	case state.Owner == l.name && working:
		l.confirmed = began
		return l.write(ctx, state, l.name, l.progress())
	case working:
		l.standBy()
		l.confirmed = began
	}
	if state.Owner != "" && state.Owner != l.name && l.ownerLives(ctx, state.Owner) {
		l.tell(func(inbox driver.Inbox) { inbox.Degraded(nil) }) // the trouble of a source that has gone
		return nil
	}

	g, err := call(ctx, l.conn, "take over an ordered group", func(ctx context.Context, a api) (*group, error) {
		return a.findGroup(ctx, l.intake.Address)
	})
	if err != nil {
		return err
	}
	if len(g.consumers) != len(l.group.consumers) {
		return fmt.Errorf("%w: a consumer of group %s", driver.ErrNotFound, g.name)
	}
	var orders []*order
	var all []progress
	earlier := make([]progress, len(g.consumers))
	copy(earlier, state.Progress)
	for i, c := range g.consumers {
		o := newOrder(earlier[i], c.ConsumerInfo, state.Owner != "" && state.Owner != l.name)
		orders, all = append(orders, o), append(all, o.progress(nil))
	}
	if err := l.write(ctx, state, l.name, all); err != nil {
		return err
	}
	l.startSources(l.next, orders)
	l.confirmed, l.next = time.Now(), l.next+driver.Source(len(orders))
	return nil
}

// ownerLives asks twice, since news of a fresh inbox takes a moment to cross a cluster.
func (l *lock) ownerLives(ctx context.Context, owner string) bool {
	for range 2 {
		soon, cancel := context.WithTimeout(ctx, 2*lockPoll)
		_, err := l.socket.RequestWithContext(soon, owner, nil)
		cancel()
		if err == nil {
			l.confirmed = time.Now()
		}
		if !errors.Is(err, natsgo.ErrNoResponders) {
			return time.Since(l.confirmed) < l.lease+2*lockPoll
		}
		_ = driverkit.Sleep(ctx, 100*time.Millisecond)
	}
	return false
}

func (l *lock) standBy() {
	l.sourcesMu.Lock()
	sources := l.sources
	l.sources = nil
	l.sourcesMu.Unlock()
	for _, p := range sources {
		p.stop()
		l.tell(func(inbox driver.Inbox) { inbox.Lost(p.source) })
	}
}

func (l *lock) progress() (all []progress) {
	for _, p := range l.currentSources() {
		p.mu.Lock()
		all = append(all, p.order.progress(p.held))
		p.mu.Unlock()
	}
	return all
}

func (l *lock) read(ctx context.Context) (lockState, error) {
	ctx, cancel := context.WithTimeout(ctx, l.lease/2)
	defer cancel()
	return call(ctx, l.conn, "read an ordered group's lock", func(ctx context.Context, a api) (state lockState, err error) {
		m, err := a.getMessage(ctx, l.group.stream, fmt.Sprintf(`{"last_by_subj":%q}`, l.group.lock(l.group.name)))
		if m != nil {
			_ = json.Unmarshal(m.Data, &state) // a damaged one is free
			state.revision, state.text = m.Sequence, m.Data
		}
		return state, err
	})
}

// check fails unless this member is the owner.
func (l *lock) check(ctx context.Context) error {
	state, err := l.read(ctx)
	if err == nil && state.Owner != l.name {
		err = fmt.Errorf("%w: another member has taken over", driver.ErrUnavailable)
	}
	return err
}

func (l *lock) write(ctx context.Context, over lockState, owner string, all []progress) error {
	text, err := json.Marshal(lockState{Owner: owner, Progress: all})
	if err != nil || bytes.Equal(text, over.text) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, l.lease/2)
	defer cancel()
	return l.conn.do(ctx, "write an ordered group's lock", func(ctx context.Context, a api) error {
		m := &natsgo.Msg{Subject: l.group.lock(l.group.name), Data: text, Header: natsgo.Header{jetstream.MsgRollup: {jetstream.MsgRollupSubject}}}
		a.sending(m.Subject)
		_, err := a.js.PublishMsg(ctx, m, jetstream.WithExpectLastSequencePerSubject(over.revision))
		return err
	})
}

// release frees the lock, once the sources have stopped.
func (l *lock) release(ctx context.Context) error {
	defer func() { _ = l.inbox.Unsubscribe() }()
	if l.socket.Broken() {
		return nil
	}
	// A save that was interrupted may land between the read and the write.
	var err error
	for range 3 {
		var state lockState
		if state, err = l.read(ctx); err != nil || state.Owner != l.name {
			return err
		}
		if all := l.progress(); all != nil {
			state.Progress = all
		}
		if err = l.write(ctx, state, "", state.Progress); err == nil || driverkit.Sleep(ctx, 20*time.Millisecond) != nil {
			break
		}
	}
	return err
}
