package rocket

import (
	"errors"
	"fmt"
	"maps"
	"slices"
)

// failuresToDegrade is how many failures in a row are more than a hiccup.
const failuresToDegrade = 3

var errAbsent = errors.New("no name server lists it; if it has gone for good, list it with: " + retiredBrokers.command("BROKER"))

// reportRoute takes the brokers that have a part of the group's topics. Those that are
// absent have no address, and so no member.
func (r *receiver) reportRoute(listed []*broker, absent []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for b := range r.troubles {
		if !slices.Contains(listed, b) {
			r.reportLocked(b, nil)
		}
	}
	if absent = slices.Compact(slices.Sorted(slices.Values(absent))); !slices.Equal(absent, r.absent) {
		r.absent = absent
		r.tellTroublesLocked()
	}
}

// report says why a broker's messages are out of reach, or with nil that they are not.
func (r *receiver) report(b *broker, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reportLocked(b, cause)
}

func (r *receiver) reportLocked(b *broker, cause error) {
	if _, known := r.troubles[b]; known == (cause != nil) {
		return
	}
	if delete(r.troubles, b); cause != nil {
		r.troubles[b] = fmt.Errorf("broker %s: %w", b.name, cause)
	}
	r.tellTroublesLocked()
}

func (r *receiver) tellTroublesLocked() {
	if r.closing || r.client.tasks.Context().Err() != nil {
		return
	}
	causes := slices.Collect(maps.Values(r.troubles))
	for _, name := range r.absent {
		causes = append(causes, fmt.Errorf("broker %s: %w", name, errAbsent))
	}
	r.inbox.Degraded(errors.Join(causes...))
}

// assess reports on a member that is connected, given how its latest rounds have failed.
func (m *member) assess(failures int, failure error) {
	r := m.receiver
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range m.queues {
		if q.failures > failures {
			failures, failure = q.failures, fmt.Errorf("pulling queue %d of topic %q: %w", q.index, q.topic, q.failure)
		}
	}
	if failures == 0 || failures >= failuresToDegrade {
		r.reportLocked(m.broker, failure)
	}
}
