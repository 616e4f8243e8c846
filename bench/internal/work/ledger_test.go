package work

import (
	"strings"
	"testing"
	"testing/synctest"
)

func TestLedgerFindsLossAndDuplicates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clear(seen[:1])
		l := newLedger(Spec{Size: 16})
		l.issue(3)
		deliver := func(numbers ...int64) {
			for _, number := range numbers {
				body := l.newBody()
				stamp(body, number, l.now())
				l.count(body)
			}
		}
		deliver(0, 2, 2)
		if err := l.await(t.Context()); err == nil || !strings.Contains(err.Error(), "1 of 3") {
			t.Errorf("with one missing, got %v", err)
		}
		deliver(1)
		if err := l.await(t.Context()); err != nil || l.fault() != nil || l.duplicates.Load() != 1 {
			t.Errorf("got %v, %v and %d duplicates; want only one duplicate", err, l.fault(), l.duplicates.Load())
		}
	})
}

func TestLedgerFindsStrangers(t *testing.T) {
	for name, spoil := range map[string]func([]byte) []byte{
		"cut short":  func(body []byte) []byte { return body[:31] },
		"changed":    func(body []byte) []byte { return append(body[:31], '!') },
		"never sent": func(body []byte) []byte { stamp(body, maxMessages-1, 0); return body },
	} {
		l := newLedger(Spec{Size: 32})
		body := l.newBody()
		stamp(body, l.issue(1), 0)
		if l.count(spoil(body)); l.fault() == nil || l.arrived.Load() != 0 {
			t.Errorf("a body that was %s passed", name)
		}
	}
}
