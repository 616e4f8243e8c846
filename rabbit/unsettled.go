package rabbit

import (
	"cmp"
	"slices"
	"time"

	"github.com/mq/mq/rabbit/internal/wire"
)

// unsettled lists the deliveries that the broker holds as unsettled on a channel.
// Settling one twice would close the channel.
type unsettled struct {
	deliveries []delivery // by rising tag
	finished   int        // how many of them
	overtaken  int        // how many unfinished ones lie before passed
	passed     uint64     // the highest tag that was acknowledged out of turn
}

type delivery struct {
	tag      uint64
	consumer string
	since    time.Time
	finished bool
}

// find returns the index of an unanswered delivery.
func (l *unsettled) find(tag uint64) (int, bool) {
	i, found := slices.BinarySearchFunc(l.deliveries, tag, func(l delivery, tag uint64) int { return cmp.Compare(l.tag, tag) })
	return i, found && !l.deliveries[i].finished
}

// heldBy counts one consumer's deliveries.
func (l *unsettled) heldBy(consumer string) (count int) {
	for i := range l.deliveries {
		if l.deliveries[i].consumer == consumer {
			count++
		}
	}
	return count
}

func (l *unsettled) finish(tag uint64) {
	if i, ok := l.find(tag); ok {
		l.deliveries[i].finished = true
		l.finished++
	}
}

// release appends the settlement that hands a delivery back.
func (l *unsettled) release(out []wire.Settlement, tag uint64) []wire.Settlement {
	i, ok := l.find(tag)
	if !ok {
		return out
	}
	copy(l.deliveries[1:], l.deliveries[:i]) // the oldest are released first, so this moves little
	l.deliveries = l.deliveries[1:]
	return append(out, wire.Settlement{Tag: tag, Requeue: true})
}

// acknowledge appends one acknowledgement for all finished deliveries at the
// front. Those behind an unfinished one cost the broker more, as each needs its
// own, so they stay unless all is set or that one has been overtaken before.
func (l *unsettled) acknowledge(out []wire.Settlement, all bool) []wire.Settlement {
	front := 0
	for front < len(l.deliveries) && l.deliveries[front].finished {
		front++
	}
	if front > 0 {
		out = append(out, wire.Settlement{Tag: l.deliveries[front-1].tag, Multiple: true})
		l.deliveries, l.finished = l.deliveries[front:], l.finished-front
	}
	if len(l.deliveries) == 0 || l.deliveries[0].tag > l.passed {
		l.overtaken = 0
	}
	if l.finished == 0 || !all && l.deliveries[0].tag > l.passed {
		return out
	}
	l.deliveries = slices.DeleteFunc(l.deliveries, func(delivery delivery) bool {
		if delivery.finished {
			out, l.passed = append(out, wire.Settlement{Tag: delivery.tag}), max(l.passed, delivery.tag)
		}
		return delivery.finished
	})
	l.finished = 0
	l.overtaken, _ = l.find(l.passed)
	return out
}
