package main

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"time"
)

const (
	// faultLead is how long before a fault a finish can be forgotten: RocketMQ
	// saves its offsets every 5 s.
	faultLead = 6 * time.Second

	// faultTail is how long after a silent fault the clients have noticed it.
	faultTail = 7 * time.Second

	// repeatLimit is how long a fault's repeats may take while the broker is up.
	// Each delivery that a further fault swallows costs NSQ's lease of 15 s.
	repeatLimit = time.Minute

	// levelsLead covers flushDelayOffsetInterval: RocketMQ 4 saves its place in
	// the delay levels every 10 s.
	levelsLead = 11 * time.Second

	// maxTimerLead keeps a stuck checkpoint from excusing everything.
	maxTimerLead = 30 * time.Second

	// deadLetterRetry is RabbitMQ's dead_letter_worker_publisher_confirm_timeout:
	// a rung of the delay ladder sends again what was not confirmed. The timer ticks
	// every 3 minutes, and takes only what is a whole tick old.
	deadLetterRetry = 2 * 3 * time.Minute
)

// fault is one disturbance, between two Unix times in nanoseconds.
type fault struct {
	from, to int64
	// outage says that the broker was away, and so could repeat nothing.
	outage bool
	// timerLead is how far back the broker's timer starts again, if it does.
	timerLead time.Duration
	// timerLag is how late the broker's timer can pass on what it held at the fault.
	timerLag time.Duration
}

// touches reports whether a message was under way near the fault.
func (f fault) touches(started, finished int64, timed bool) bool {
	lead := faultLead
	if timed {
		lead = max(lead, f.timerLead)
	}
	return started <= f.to+int64(faultTail) && finished >= f.from-int64(lead)
}

// faults are in the order in which they fell.
type faults []fault

// excuse reports whether a fault explains why a message that had been finished
// came again, and how long after the nearest such fault it did.
func (all faults) excuse(started, finished, again int64, timed bool) (after time.Duration, excused bool) {
	var away int64
	for _, f := range slices.Backward(all) {
		if f.from > again {
			continue
		}
		limit := repeatLimit
		if timed {
			limit += f.timerLag
		}
		if after = time.Duration(max(again-f.to-away, 0)); after <= limit && f.touches(started, finished, timed) {
			return after, true
		}
		if f.outage {
			away += min(f.to, again) - f.from
		}
	}
	return 0, false
}

// heldUntil returns the time until which a broker's timer may hold a message up.
func (all faults) heldUntil() (last int64) {
	for _, f := range all {
		last = max(last, f.to+int64(f.timerLag))
	}
	return last
}

// timerLead returns how much of its timer a RocketMQ broker that was killed at
// the given time will replay. Version 5 goes back to a checkpoint that it writes
// a second after each pass over its whole timer wheel, which no setting bounds.
// So the checkpoint is read: it starts with that time in milliseconds.
func timerLead(brokerDir string, killed int64) time.Duration {
	checkpoint, err := os.ReadFile(filepath.Join(brokerDir, "store", "config", "timercheck"))
	if err != nil || len(checkpoint) < 8 {
		return levelsLead
	}
	resumesAt := time.UnixMilli(int64(binary.BigEndian.Uint64(checkpoint)))
	return min(time.Unix(0, killed).Sub(resumesAt)+time.Second, maxTimerLead)
}
