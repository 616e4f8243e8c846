package main

import (
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/mq/mq/internal/testbroker"
)

const (
	recoveryLimit = 5 * time.Second
	// shareLimit is for a RocketMQ consumer, whose queues can rightly stay with
	// another member until that has rejoined and given them up.
	shareLimit = 15 * time.Second
	// kafkaShareLimit outlasts the session of a member that was killed, which a new
	// coordinator starts afresh, and which holds up the rebalance.
	kafkaShareLimit = 15*time.Second + recoveryLimit
	memoryLimit     = 64 << 20
	memorySlack     = 16 << 20 // for a fault in the second half that is worse than any in the first
)

// electionTime is how long a cluster may wait before it replaces a leader that was killed,
// even one that is back at once. NATS's is maxElectionTimeoutDefault, which has no setting.
var electionTime = map[testbroker.Name]time.Duration{testbroker.NATS: 9 * time.Second}

// duplicateLimit is how many messages may repeat, whatever excuses them: 5,062 for
// a million messages and 100 faults, and in proportion to whichever a run has more of.
func duplicateLimit(messages, faults int) int {
	const perFullRun = 5062
	const least = 1024 // one fault can repeat all that the consumers have in flight
	return max(least, perFullRun*messages/1_000_000, perFullRun*faults/100)
}

// judge prints the run's figures, and returns all that is wrong with them.
func (r *run) judge(took time.Duration, peak int64) error {
	t := r.ledger.tally(r.db)
	limit := duplicateLimit(t.confirmed, r.faults)
	log.Printf("%s: seed %d, %d faults in %v\n"+
		"  confirmed %d (%d of them far from any fault, %d in order), unconfirmed %d, refused %d, rolled back %d\n"+
		"  lost %d, early %d, overtaken %d, wrongly delivered %d, wrongly dead-lettered %d\n"+
		"  duplicated %d of %d allowed (%d had waited in a timer; %d unexcused, the others within %v of their fault)\n"+
		"  %d broadcast subscribers killed after seeing %d messages; the hung handler began %d times\n"+
		"  every worker back within %v; peak memory %d MiB halfway, %d MiB at the end",
		r.name, r.seed, r.faultsDone, took.Round(time.Second),
		t.confirmed, t.calm, t.ordered, t.uncertain, t.refused, t.rolledBack,
		len(t.lost), len(t.early), len(t.overtaken), len(t.wrong), len(t.deadLettered),
		t.duplicated, limit, t.duplicatedTimed, len(t.unexcused), t.latestRepeat.Round(100*time.Millisecond),
		r.broadcastsKilled.Load(), t.broadcast, t.hangs,
		max(r.slowestStart, r.slowestShare).Round(10*time.Millisecond), r.halfwayPeak>>20, peak>>20)

	errs := []error{
		t.err, r.complain("early", t.early), r.complain("overtaken", t.overtaken), r.complain("wrongly delivered", t.wrong),
		r.complain("wrongly dead-lettered", t.deadLettered), r.complain("duplicated with no fault to excuse it", t.unexcused),
	}
	if !r.expectsLoss() {
		errs = append(errs, r.complain("lost", t.lost))
	}
	if r.poison {
		summary, err := r.poisoned.judge()
		log.Printf("%s: %s", r.name, summary)
		errs = append(errs, err)
	}
	failIf := func(wrong bool, format string, args ...any) {
		if wrong {
			errs = append(errs, fmt.Errorf(format, args...))
		}
	}
	failIf(t.duplicated > limit, "%d messages were duplicated, and at most %d may be", t.duplicated, limit)
	failIf(r.slowestStart > recoveryLimit+electionTime[r.name], "traffic took %v to follow the broker's return", r.slowestStart)
	allowed := shareLimit
	if r.name == testbroker.Kafka {
		allowed = kafkaShareLimit
	}
	failIf(r.slowestShare > allowed, "a consumer took %v to get its share after the broker's return", r.slowestShare)
	failIf(peak > min(memoryLimit, r.halfwayPeak+memorySlack), "a worker grew from %d to %d MiB", r.halfwayPeak>>20, peak>>20)
	// A run proves nothing of what it did not do.
	failIf(t.confirmed < r.messages, "only %d messages were confirmed and had to arrive", t.confirmed)
	failIf(t.ordered == 0 && r.client.Capabilities().Ordering, "no message of the ordered group was confirmed")
	failIf(r.broadcastsKilled.Load() == 0, "no broadcast subscriber saw a message")
	failIf(t.hangs == 0, "no handler hung")
	return errors.Join(errs...)
}

// complain quotes a few of the messages, from all over the run.
func (r *run) complain(what string, numbers []int) error {
	if len(numbers) == 0 {
		return nil
	}
	text := fmt.Sprintf("%d messages %s, such as:", len(numbers), what)
	for i := 0; i < len(numbers); i += len(numbers)/12 + 1 {
		text += "\n  " + r.ledger.describe(numbers[i])
	}
	return errors.New(text)
}
