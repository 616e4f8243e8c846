package work

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// A body is one line of text. It starts with its number and the microsecond at
// which it is due, packed in 16 hexadecimal digits.
const (
	stampSize   = 16
	timeBits    = 38
	maxMessages = 1 << (64 - timeBits)
)

// patience is how long a run waits with nothing arriving.
const patience = 30 * time.Second

// ledger numbers the messages of a run, and ticks them off as they arrive.
type ledger struct {
	epoch    time.Time
	template []byte
	patience time.Duration

	issued, arrived   atomic.Int64
	duplicates, early atomic.Int64
	firstFault        atomic.Pointer[error]
}

func newLedger(spec Spec) *ledger {
	noise := make([]byte, spec.Size)
	rand.Read(noise)
	return &ledger{
		epoch:    time.Now(),
		template: base64.StdEncoding.AppendEncode(nil, noise)[:spec.Size],
		patience: patience + spec.Delay + spec.Jitter,
	}
}

func (l *ledger) now() time.Duration { return time.Since(l.epoch) }

// issue reserves n numbers, and returns the first.
func (l *ledger) issue(n int) int64 { return l.issued.Add(int64(n)) - int64(n) }

func (l *ledger) newBody() []byte { return bytes.Clone(l.template) }

func stamp(body []byte, number int64, due time.Duration) {
	var packed [stampSize / 2]byte
	binary.BigEndian.PutUint64(packed[:], uint64(number)<<timeBits|uint64(due.Microseconds()))
	hex.Encode(body, packed[:])
}

// read undoes stamp. A body that was never sent is a fault.
func (l *ledger) read(body []byte) (number int64, due time.Duration, ok bool) {
	var packed [stampSize / 2]byte
	if len(body) == len(l.template) && bytes.Equal(body[stampSize:], l.template[stampSize:]) {
		_, err := hex.Decode(packed[:], body[:stampSize])
		word := binary.BigEndian.Uint64(packed[:])
		if number = int64(word >> timeBits); err == nil && number < l.issued.Load() {
			return number, time.Duration(word&(1<<timeBits-1)) * time.Microsecond, true
		}
	}
	l.fail(fmt.Errorf("a message arrived that is damaged or not yet due: %d bytes, starting %q", len(body), string(body[:min(len(body), stampSize)])))
	return 0, 0, false
}

// tick records an arrival, and returns how many there are now, or 0 for a duplicate.
func (l *ledger) tick(number int64) int64 {
	if !seen.add(number) {
		l.duplicates.Add(1)
		return 0
	}
	return l.arrived.Add(1)
}

// count is a handler that only ticks messages off.
func (l *ledger) count(body []byte) bool {
	if number, _, ok := l.read(body); ok {
		l.tick(number)
	}
	return true
}

// fail ends the run with err, unless that is nil.
func (l *ledger) fail(err error) {
	if err != nil {
		fault := err // so that only a failure allocates
		l.firstFault.CompareAndSwap(nil, &fault)
	}
}

func (l *ledger) fault() error {
	if err := l.firstFault.Load(); err != nil {
		return *err
	}
	return nil
}

// await returns when every message issued so far has arrived, or on a fault.
func (l *ledger) await(ctx context.Context) error {
	want := l.issued.Load()
	for got, progress := l.arrived.Load(), time.Now(); got < want && l.fault() == nil; {
		if ctx.Err() != nil || time.Since(progress) > l.patience {
			return errors.Join(fmt.Errorf("%d of %d messages never arrived", want-got, want), ctx.Err())
		}
		time.Sleep(5 * time.Millisecond)
		if now := l.arrived.Load(); now > got {
			got, progress = now, time.Now()
		}
	}
	return nil
}

// bitset holds message numbers.
type bitset [maxMessages / 64]atomic.Uint64

// These are not on the heap, where their size would put off garbage collections
// and flatter a wasteful contender. Only the pages that are touched are resident.
var (
	seen, failed bitset
	timings      [1 << 21]atomic.Int64
)

// add reports whether n was new.
func (b *bitset) add(n int64) bool {
	bit := uint64(1) << (n % 64)
	return b[n/64].Or(bit)&bit == 0
}
