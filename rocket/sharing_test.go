package rocket

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

// busyOwner is a member that holds the only queue, and has m0 in its window of 1.
func busyOwner(t *testing.T, messages int) (*oneQueue, *bareMember) {
	o := newOneQueue(t, testbroker.URL(t, testbroker.Rocket), driver.Shared, messages)
	o.intake.Window = 1
	owner := o.join()
	owner.await(t, 1)
	return o, owner
}

func (m *bareMember) received() (seen []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range m.deliveries {
		seen = append(seen, fmt.Sprintf("%s/%d", d.Body, d.Redeliveries))
	}
	return seen
}

func (m *bareMember) expect(t *testing.T, want ...string) []driver.Delivery {
	t.Helper()
	got := m.await(t, len(want))
	if seen := m.received(); !slices.Equal(seen, want) {
		t.Fatalf("got %q, want %q", seen, want)
	}
	return got
}

func TestOneQueueFeedsEveryMember(t *testing.T) {
	t.Parallel()
	const n = offersAtOnce + 4
	o, owner := busyOwner(t, n)
	o.intake.Window = 4
	members := []*bareMember{owner}
	for range n / 4 {
		members = append(members, o.join())
	}
	var seen []string
	eventually(t, "every message is with a member", func() bool {
		seen = nil
		for _, m := range members {
			seen = append(seen, m.received()...)
		}
		return len(seen) >= n
	})
	if slices.Sort(seen); len(slices.Compact(slices.Clone(seen))) != len(seen) {
		t.Fatalf("some came twice: %q", seen)
	}
	eventually(t, "all count as in flight", func() bool {
		stats, err := o.admin.Stats(t.Context(), o.intake.Address)
		return err == nil && stats.Ready == 0 && stats.InFlight == n
	})
	for _, m := range members {
		m.finishAllBut(m.await(t, 0))
	}
	eventually(t, "the offset has passed them", func() bool { return o.offset() == n })
}

func TestAClaimedMessageComesBackCounted(t *testing.T) {
	t.Parallel()
	o, owner := busyOwner(t, 2)
	releasing := o.join()
	d := releasing.expect(t, "m1/0")[0]
	releasing.SetWindow(0)
	releasing.Release([]driver.Receipt{d.Receipt})

	crashing := o.join()
	crashing.expect(t, "m1/1")
	dead := crashing.Receiver.(*receiver)
	dead.mu.Lock()
	holder := claimantOf(dead.attending[crashing.conn.knownBrokers()[0]].self.session)
	dead.mu.Unlock()
	// As if it were to die before it could unlock the offer.
	_, err := firstSession(t, o.admin).lock(t.Context(), dead.members, holder, queueID{o.intake.Topic, 0}.offerSlot(0))
	must(t, err)
	crashing.crash()

	closing, began := o.join(), time.Now()
	if closing.expect(t, "m1/2"); time.Since(began) > lockTrust {
		t.Fatal("the offer was free only when its lock had expired")
	}
	must(t, closing.Close(t.Context()))

	owner.finishAllBut(owner.await(t, 1))
	must(t, owner.Close(t.Context()))
	o.join().expect(t, "m1/2")
}

func TestAClaimOutlastsTheQueuesOwner(t *testing.T) {
	t.Parallel()
	o, owner := busyOwner(t, 2)
	claimant := o.join()
	claimed := claimant.expect(t, "m1/0")
	claimant.SetWindow(0)
	must(t, owner.Close(t.Context()))

	o.intake.Window = 10
	heir := o.join()
	o.expect(heir, 0, "m0/0")
	heir.finishAllBut(heir.await(t, 1))
	o.awaitUnfinished(1)
	must(t, heir.Close(t.Context()))

	claimant.finishAllBut(claimed) // while nobody has the queue
	must(t, claimant.Close(t.Context()))
	o.awaitUnfinished(0)
	o.expect(o.join(), 0)
}

// A member of the first release knows nothing of offers, and goes by the offset alone.
func TestAQueueWithClaimsIsNotLeftToTheFirstRelease(t *testing.T) {
	t.Parallel()
	o, owner := busyOwner(t, 2)
	claimant := o.join()
	claimed := claimant.expect(t, "m1/0")
	old, r := identity{receiver: newID(), session: newID()}, owner.Receiver.(*receiver)
	must(t, firstSession(t, o.admin).heartbeat(t.Context(), consumer, r.members, old.String()))
	eventually(t, "the owner knows of it", func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.attending[r.client.knownBrokers()[0]].mixed
	})
	owner.finishAllBut(owner.await(t, 1))
	closed := make(chan error, 1)
	go func() { closed <- owner.Close(t.Context()) }()
	select {
	case err := <-closed:
		t.Fatalf("Close returned %v under a claim", err)
	case <-time.After(500 * time.Millisecond):
	}
	claimant.finishAllBut(claimed)
	must(t, <-closed)
	if offset := o.offset(); offset != 2 {
		t.Errorf("the offset is %d, want 2", offset)
	}
}

func TestAQueueMovesWhileItsHandlerRuns(t *testing.T) {
	t.Parallel()
	o, owner := busyOwner(t, 1)
	heir := o.join()
	owner.SetWindow(0)
	r := heir.Receiver.(*receiver)
	eventually(t, "the queue has moved", func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.queueAtLocked(r.client.knownBrokers()[0], queueID{o.intake.Topic, 0}) != nil
	})
	o.expect(heir, 0)
	o.awaitUnfinished(1)
	owner.finishAllBut(owner.await(t, 1))
	eventually(t, "the offset has passed both", func() bool { return o.offset() == 2 })
	heir.expect(t, "last0/0")
}
