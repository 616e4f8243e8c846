package mq_test

import (
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
)

// rig is a client on an in-memory broker of its own, in fake time. Its methods
// stand for the topic "jobs" and the group "workers".
type rig struct {
	*mq.Client
	t   *testing.T
	url string

	mu    sync.Mutex
	notes []string
}

func withRig(t *testing.T, test func(t *testing.T, r *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, url: "mem://" + mq.NewID()}
		r.Client = r.open()
		test(t, r)
	})
}

// open returns another client on the same broker.
func (r *rig) open(opts ...mq.Option) *mq.Client {
	r.t.Helper()
	client, err := mq.Open(r.t.Context(), r.url, append(opts, mq.WithLogger(quiet))...)
	r.ok(err)
	r.t.Cleanup(func() { r.ok(client.Close()) })
	return client
}

func (r *rig) ok(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) fails(err, want error) {
	r.t.Helper()
	if !errors.Is(err, want) {
		r.t.Fatalf("got error %v, want %v", err, want)
	}
}

func (r *rig) started(sub mq.Subscription, err error) mq.Subscription {
	r.t.Helper()
	r.ok(err)
	return sub
}

// send publishes a message with each ID.
func (r *rig) send(ids ...string) {
	r.t.Helper()
	for _, id := range ids {
		_, err := r.Publish(r.t.Context(), "jobs", mq.Message{ID: id})
		r.ok(err)
	}
}

func (r *rig) note(what string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.notes = append(r.notes, what)
}

// after lets time pass, and takes the notes made since it was last called.
func (r *rig) after(d time.Duration) []string {
	time.Sleep(d)
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	notes := r.notes
	r.notes = nil
	return notes
}

func (r *rig) same(got []string, want ...string) {
	r.t.Helper()
	if !slices.Equal(got, want) {
		r.t.Fatalf("got %q, want %q", got, want)
	}
}

func (r *rig) sameSet(got []string, want ...string) {
	r.t.Helper()
	r.same(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))...)
}

// dead lists the dead letters as "ID: error".
func (r *rig) dead() (letters []string) {
	r.t.Helper()
	synctest.Wait()
	for d, err := range r.DeadLetters(r.t.Context(), "jobs", "workers") {
		r.ok(err)
		letters = append(letters, d.ID+": "+d.DeadLetter.Error)
	}
	return letters
}

var retryEachSecond = mq.WithRetryDelay(func(int) time.Duration { return time.Second })
