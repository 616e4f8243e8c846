package rocket

import (
	"errors"
	"fmt"
	"maps"
	"slices"
)

// failuresToDegrade is how many failures in a row are more than a hiccup.
const failuresToDegrade = 3

// report says why a broker's messages are out of reach, or with nil that they are not.
func (r *receiver) report(broker string, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reportLocked(broker, cause)
}

func (r *receiver) reportLocked(broker string, cause error) {
	if _, known := r.troubles[broker]; known == (cause != nil) || r.closing {
		return
	}
	if delete(r.troubles, broker); cause != nil {
		r.troubles[broker] = fmt.Errorf("broker %s: %w", broker, cause)
	}
	var causes []error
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
