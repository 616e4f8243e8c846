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

// reportAbsent reports on the brokers that have a part of the group's topics but no
// address, and so no member.
func (r *receiver) reportAbsent(brokers []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if brokers = slices.Compact(slices.Sorted(slices.Values(brokers))); !slices.Equal(brokers, r.absent) {
		r.absent = brokers
		r.tellTroublesLocked()
	}
}

// report says why a broker's messages are out of reach, or with nil that they are not.
func (r *receiver) report(broker string, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reportLocked(broker, cause)
}

func (r *receiver) reportLocked(broker string, cause error) {
	if _, known := r.troubles[broker]; known == (cause != nil) {
		return
	}
	if delete(r.troubles, broker); cause != nil {
		r.troubles[broker] = fmt.Errorf("broker %s: %w", broker, cause)
	}
	r.tellTroublesLocked()
}

func (r *receiver) tellTroublesLocked() {
	if r.closing {
		return
	}
	var causes []error
	for _, name := range r.absent {
		causes = append(causes, fmt.Errorf("broker %s: %w", name, errAbsent))
	}
	for _, name := range slices.Sorted(maps.Keys(r.troubles)) {
		causes = append(causes, r.troubles[name])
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
		r.reportLocked(m.broker.name, failure)
	}
}
