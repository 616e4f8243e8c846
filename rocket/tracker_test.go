package rocket

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestTrackerAgreesWithASetAndStaysSmall(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var l offsetTracker
	l.pulled(0, 0) // and never finished
	open, next, frontier := map[int64]bool{0: true}, int64(1), int64(0)
	for range 20_000 {
		next += 1 + random.Int64N(40)/39 // a filter leaves gaps
		l.pulled(next, 0)
		l.mark(next, delivered)
		open[next] = true
		for range 8 {
			offset := max(1, next-random.Int64N(20))
			if l.isDelivered(offset) != open[offset] {
				t.Fatalf("offset %d is delivered: %v, want %v", offset, l.isDelivered(offset), open[offset])
			}
			if l.finish(offset); open[offset] {
				delete(open, offset)
				frontier = max(frontier, offset+1)
			}
		}
	}
	want := slices.DeleteFunc(slices.Sorted(maps.Keys(open)), func(offset int64) bool { return offset >= frontier })
	if got := l.holes(); !slices.Equal(got, want) {
		t.Errorf("holes are %v, want %v", got, want)
	}
	if len(l.entries) > 3000 {
		t.Errorf("%d entries for %d unfinished messages", len(l.entries), len(open))
	}
}
