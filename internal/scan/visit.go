package scan

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"hash/crc32"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// arrival is a message that has yet to be taken or passed over.
type arrival struct {
	*consume.Attempt
	id        string
	identity  identity
	awaited   bool // the scan does not end before it
	rotatable bool
}

// handle does not wait for a copy. The publisher so gets the copies in the order of the
// queue, which keeps each key's, and they share writes.
func (sc *Scan) handle(a *consume.Attempt, m *driver.Message) consume.Outcome {
	_, stamped := m.Headers[stored.DeadAt]
	in := arrival{Attempt: a, id: m.ID, identity: identify(m)}
	in.rotatable = stamped && m.Size() < sc.Caps.MaxSize-64 && stored.IsDeadLetterTopic(sc.Queue.Topic)

	sc.mu.Lock()
	_, repeat := sc.passed[in.identity] // the broker took it back, and has sent it again
	skip := repeat || m.Headers[stored.Pass] == sc.pass
	if in.awaited = !skip && !sc.isLateLocked(m); in.awaited {
		sc.rotation.arrived()
		sc.seen++
		sc.active++
	}
	skip = skip || sc.err != nil || wait.Closed(sc.stop)
	sc.mu.Unlock()
	if skip {
		return sc.conclude(in, false, nil)
	}

	copied := &publish.Pending{Out: driver.Outgoing{Message: *m}}
	take, err := sc.visit(&copied.Out)
	if take = take && err == nil && a.Err() == nil; !take || sc.To == nil {
		return sc.conclude(in, take, err)
	}
	copied.Out.Headers = stored.With(copied.Out.Headers, map[string]string{stored.Pass: sc.pass})
	if size := copied.Out.Size(); size > sc.To.Caps.MaxSize && !copied.Out.Salvage {
		return sc.conclude(in, false, fmt.Errorf("message %q: %w", m.ID, sc.To.TooLarge(size)))
	}
	a.SetManual(true)
	sc.To.Async(a, copied, nil, nil)
	stop := context.AfterFunc(a, func() { sc.To.Abandon(a.Err(), copied) })
	copied.OnDone(func(err error) {
		if stop(); driver.Stored(err) {
			err = nil
		}
		_ = a.Answer(sc.conclude(in, err == nil, err), false)
	})
	return consume.Outcome{}
}

// conclude counts a message, and returns its answer.
func (sc *Scan) conclude(in arrival, taken bool, err error) consume.Outcome {
	if taken {
		err = sc.report(in.id)
	}
	if err != nil && in.Err() != nil {
		err = nil // its lease is lost, so it comes again
	}
	sc.mu.Lock()
	defer sc.mu.Unlock()
	if sc.err = cmp.Or(sc.err, err); in.awaited {
		sc.active--
		sc.lastActive = time.Now()
	}
	if taken {
		sc.taken++
		return consume.Outcome{}
	}
	if in.rotatable && sc.kept >= maxKept {
		sc.lastRotated = time.Now()
		if sc.rotation.next() {
			return consume.Outcome{Action: consume.RotateToSpare}
		}
		return consume.Outcome{Action: consume.Rotate}
	}
	sc.kept++
	sc.passed[in.identity] = struct{}{}
	return consume.Outcome{Action: consume.Keep}
}

func (sc *Scan) visit(m *driver.Outgoing) (take bool, err error) {
	sc.visiting.Lock()
	defer sc.visiting.Unlock()
	defer survive(m.ID, &err)
	return sc.Visit(m)
}

func (sc *Scan) report(id string) (err error) {
	sc.reporting.Lock()
	defer sc.reporting.Unlock()
	defer survive(id, &err)
	if sc.reported++; sc.Progress != nil {
		sc.Progress(sc.reported)
	}
	if sc.Took != nil {
		sc.Took(id)
	}
	return nil
}

// survive makes an error of a panic in the user's code, which would otherwise leave the
// scan waiting for ever.
func survive(id string, err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("message %q: panic: %v", id, cause)
	}
}

// isLateLocked reports whether a dead letter came after the start. Those can keep coming,
// so the scan visits them but does not wait for their end. Its time may be by a clock
// that is ahead, so the broker's count has the first word.
func (sc *Scan) isLateLocked(m *driver.Message) bool {
	beyondCount := sc.expected >= 0 && sc.seen >= sc.expected || sc.expected < 0 && time.Since(sc.started) > wait.CallTimeout
	at, stamped := m.Headers[stored.DeadAt] // one that was salvaged has no time
	return beyondCount && !sc.Follow && (stored.ParseTime(at).After(sc.started) || !stamped && stored.IsDeadLetterTopic(sc.Queue.Topic))
}

// identity tells apart the messages of a queue, whose IDs and times may repeat, in little memory.
type identity [16]byte

func identify(m *driver.Message) identity {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q %d %d %d",
		m.ID, m.Key, m.Headers[stored.DeadNonce], m.Headers[stored.DeadAt], m.Timestamp.UnixNano(), m.Attempts, crc32.ChecksumIEEE(m.Body)))
	return identity(sum[:])
}
