package backoff

import (
	"math"
	"testing"
	"time"
)

func TestAfterDoublesUpToMax(t *testing.T) {
	p := Policy{First: time.Second, Max: 15 * time.Minute}
	for range 100 {
		for failures, least := range map[int]time.Duration{
			1: time.Second, 2: 2 * time.Second, 10: 512 * time.Second, 11: 12 * time.Minute, math.MaxInt: 12 * time.Minute,
		} {
			if got := p.After(failures); got < least || got > min(least+least/4, p.Max) {
				t.Fatalf("After(%d) = %v, want a little over %v", failures, got, least)
			}
		}
	}
}
