package mq_test

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

var quiet = slog.New(slog.DiscardHandler)

// stub is a driver that a test steers by hand, for timings that no broker gives on demand.
type stub struct {
	caps       driver.Capabilities
	publish    func(ctx context.Context, batch []*driver.Outgoing)
	groupLease time.Duration
	closing    func() // runs in a receiver's Close

	mu                        sync.Mutex
	inbox                     driver.Inbox
	sessions, window          int
	acked, released, extended []uint64
}

func (s *stub) open(t *testing.T, opts ...mq.Option) *mq.Client {
	t.Helper()
	s.caps.MaxSize = 1 << 20
	client, err := mq.OpenDriver(t.Context(), s, "stub://", append(opts, mq.WithLogger(quiet))...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func (s *stub) subscribe(t *testing.T, h mq.HandlerFunc, opts ...mq.SubscribeOption) mq.Subscription {
	t.Helper()
	sub, err := s.open(t).Subscribe(t.Context(), "t", "g", h, opts...)
	if err != nil {
		t.Fatal(err)
	}
	return sub
}

// deliver numbers the messages from 1.
func (s *stub) deliver(msgs ...driver.Message) {
	batch := make([]driver.Delivery, len(msgs))
	for i, msg := range msgs {
		batch[i] = driver.Delivery{Message: msg, Receipt: driver.Receipt{Source: 1, Tag: uint64(i + 1)}}
	}
	s.current().Deliver(batch)
}

func (s *stub) current() driver.Inbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.inbox
}

func (s *stub) currentWindow() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.window
}

func (s *stub) expect(t *testing.T, what string, tags *[]uint64, want ...uint64) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if got := slices.Compact(slices.Sorted(slices.Values(*tags))); !slices.Equal(got, want) {
		t.Errorf("%s %v, want %v", what, got, want)
	}
}

func (s *stub) Keys() []string                                           { return nil }
func (s *stub) Open(context.Context, driver.Config) (driver.Conn, error) { return s, nil }
func (s *stub) Capabilities() driver.Capabilities                        { return s.caps }
func (s *stub) Ping(context.Context) error                               { return nil }
func (s *stub) Declare(context.Context, driver.Address) error            { return nil }
func (s *stub) Close() error                                             { return nil }

func (s *stub) Publish(ctx context.Context, batch []*driver.Outgoing) {
	if s.publish != nil {
		s.publish(ctx, batch)
	}
}

func (s *stub) Receive(_ context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.inbox, s.window = inbox, intake.Window
	s.sessions++
	return stubReceiver{s}, nil
}

type stubReceiver struct{ *stub }

func (r stubReceiver) Ack(receipts []driver.Receipt)     { r.note(&r.acked, receipts) }
func (r stubReceiver) Release(receipts []driver.Receipt) { r.note(&r.released, receipts) }
func (r stubReceiver) Extend(receipts []driver.Receipt)  { r.note(&r.extended, receipts) }

func (r stubReceiver) Lease() time.Duration { return r.groupLease }

func (r stubReceiver) Close(context.Context) error {
	if r.closing != nil {
		r.closing()
	}
	return nil
}

func (r stubReceiver) SetWindow(n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.window = n
}

func (r stubReceiver) note(tags *[]uint64, receipts []driver.Receipt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, receipt := range receipts {
		*tags = append(*tags, receipt.Tag)
	}
}

func failAll(err error) func(context.Context, []*driver.Outgoing) {
	return func(_ context.Context, batch []*driver.Outgoing) {
		for _, out := range batch {
			out.Err = err
		}
	}
}
