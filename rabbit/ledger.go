package rabbit

import (
	"cmp"
	"slices"
	"time"

	"github.com/mq/mq/rabbit/internal/wire"
)

// ledger lists the deliveries that the broker holds as unsettled on a channel.
// Settling one twice would close the channel.
type ledger struct {
	loans    []loan // by rising tag
	finished int    // how many of them
	passed   uint64 // the highest tag that was acknowledged out of turn
}

type loan struct {
	tag      uint64
	consumer string
	since    time.Time
	finished bool
}

// find returns the index of an unanswered delivery.
func (l *ledger) find(tag uint64) (int, bool) {
	i, found := slices.BinarySearchFunc(l.loans, tag, func(l loan, tag uint64) int { return cmp.Compare(l.tag, tag) })
	return i, found && !l.loans[i].finished
}

func (l *ledger) finish(tag uint64) {
	if i, ok := l.find(tag); ok {
		l.loans[i].finished = true
		l.finished++
	}
}

// release appends the settlement that hands a delivery back.
func (l *ledger) release(out []wire.Settlement, tag uint64) []wire.Settlement {
	i, ok := l.find(tag)
	if !ok {
		return out
	}
	copy(l.loans[1:], l.loans[:i]) // the oldest are released first, so this moves little
	l.loans = l.loans[1:]
	return append(out, wire.Settlement{Tag: tag, Requeue: true})
}

// acknowledge appends one acknowledgement for all finished deliveries at the
// front. Those behind an unfinished one cost the broker more, as each needs its
// own, so they stay unless all is set or that one has been overtaken before.
func (l *ledger) acknowledge(out []wire.Settlement, all bool) []wire.Settlement {
	front := 0
	for front < len(l.loans) && l.loans[front].finished {
		front++
	}
	if front > 0 {
		out = append(out, wire.Settlement{Tag: l.loans[front-1].tag, Multiple: true})
		l.loans, l.finished = l.loans[front:], l.finished-front
	}
	if l.finished == 0 || !all && l.loans[0].tag > l.passed {
		return out
	}
	l.loans = slices.DeleteFunc(l.loans, func(loan loan) bool {
		if loan.finished {
			out, l.passed = append(out, wire.Settlement{Tag: loan.tag}), max(l.passed, loan.tag)
		}
		return loan.finished
	})
	l.finished = 0
	return out
}
