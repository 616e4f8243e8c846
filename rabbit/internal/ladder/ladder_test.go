package ladder

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

func names(p Path) string {
	var hops []string
	for r := range p.Hops {
		hops = append(hops, r.String())
	}
	return strings.Join(hops, " ")
}

func TestPaths(t *testing.T) {
	const transit = 200 * time.Microsecond // from the call to the driver
	for delay, want := range map[time.Duration]string{
		-time.Second:                          "",
		time.Millisecond:                      "25ms",
		100 * time.Millisecond:                "100ms",
		1500 * time.Millisecond:               "1500ms",
		10 * time.Second:                      "10s",
		90 * time.Second:                      "90s",
		15 * time.Minute:                      "15m",
		61 * time.Minute:                      "1h 1m",
		2*time.Minute + 7290*time.Millisecond: "2m 7s 300ms",
		36 * time.Hour:                        "36h",
		7 * day:                               "7d",
		90 * day:                              "90d",
		365 * day:                             "365d",
		math.MaxInt64:                         "360d 29d 23h 59m 59s 975ms",
	} {
		if got := names(For(delay - transit)); got != want {
			t.Errorf("%v waits in %q, want %q", delay, got, want)
		}
	}
}

func TestKeysAndPatternsNeverChange(t *testing.T) {
	seven := Rung{Level: 4, Digit: 7}
	got := []string{For(2*time.Minute + 7300*time.Millisecond).Key(Word("a.b:c")), seven.FirstPattern(), seven.Pattern(), PatternFor("a~b:c")}
	want := []string{"0.0.0.2.7.12.a~b:c", "0.0.0.0.7.*.*", "*.*.*.*.7.*.*", "*.*.*.*.*.*.a~b:c"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestRungsAreFewAndDistinct(t *testing.T) {
	seen := map[string]bool{}
	for _, r := range Rungs() {
		seen[r.String()] = true
	}
	if len(seen) != 227 || len(Rungs()) != len(seen) {
		t.Errorf("%d rungs have %d names, want 227 of each", len(Rungs()), len(seen))
	}
}

func matches(pattern, key string) bool {
	return slices.EqualFunc(strings.Split(pattern, "."), strings.Split(key, "."), func(p, word string) bool { return p == "*" || p == word })
}

// travel routes a key as the broker would, by the rungs' patterns alone.
func travel(t *testing.T, key string) (hops []Rung) {
	for _, r := range Rungs() {
		if matches(r.FirstPattern(), key) {
			hops = append(hops, r)
		}
	}
	if len(hops) != 1 {
		t.Fatalf("%s enters at %v, want one rung", key, hops)
	}
	for _, r := range Rungs() {
		if r.Level > hops[0].Level && matches(r.Pattern(), key) {
			hops = append(hops, r)
		}
	}
	return hops
}

func checkDelay(t *testing.T, delay, lost time.Duration) {
	path := For(delay)
	if delay <= 0 {
		if path != (Path{}) {
			t.Fatalf("%v waits in %s", delay, names(path))
		}
		return
	}
	hops := travel(t, path.Key("topic"))
	if !slices.Equal(hops, slices.Collect(path.Hops)) {
		t.Fatalf("%v is routed through %v, not %s", delay, hops, names(path))
	}
	var total time.Duration
	for _, r := range hops {
		total += r.TTL()
	}
	if want := min(delay, Longest); total < want || total >= want+Step {
		t.Fatalf("%v waits for %v", delay, total)
	}
	if delay < time.Hour && len(hops) > 3 {
		t.Fatalf("%v takes %d hops", delay, len(hops))
	}

	left := min(delay, Longest) - min(max(lost, 0), delay)
	if expiration := path.Expiration(left); expiration != "" {
		ms, err := strconv.ParseInt(expiration, 10, 64)
		if err != nil || ms <= 0 {
			t.Fatalf("%v has the expiration %q", delay, expiration)
		}
		if total += time.Duration(ms)*time.Millisecond - hops[0].TTL(); ms == 1 && total >= left {
			return // the first hop can be cut no shorter
		}
	}
	if total < left || total > max(left, 0)+2*time.Millisecond {
		t.Fatalf("%v, with %v left, waits for %v", delay, left, total)
	}
}

func TestEveryDelayIsMetAndNeverShortened(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		delay := time.Duration(random.Int64N(1 << (16 + random.IntN(41))))
		checkDelay(t, delay, time.Duration(random.Int64N(int64(200*time.Millisecond))))
	}
	for _, r := range Rungs() {
		checkDelay(t, r.TTL(), 0)
		checkDelay(t, r.TTL()+1, 0)
		if got := names(For(r.TTL())); got != r.String() {
			t.Errorf("%v waits in %q, not in its own rung", r.TTL(), got)
		}
	}
}

func FuzzDelay(f *testing.F) {
	for _, delay := range []time.Duration{math.MinInt64, 0, 1, time.Second, Longest, math.MaxInt64} {
		f.Add(int64(delay), int64(time.Millisecond))
	}
	f.Fuzz(func(t *testing.T, delay, lost int64) { checkDelay(t, time.Duration(delay), time.Duration(lost)) })
}

func TestCoarseRungsReachAnyDelayInFewTrips(t *testing.T) {
	for delay := time.Millisecond; delay < 24*time.Hour; delay += delay/7 + time.Millisecond {
		left, trips := delay, 0
		for ; trips == 0 || left > time.Second; trips++ {
			if trips == 8 {
				t.Fatalf("%v of %v is left after %d trips", left, delay, trips)
			}
			for r := range Within(left, Rung.IsCoarse).Hops {
				left -= r.TTL()
			}
		}
		if left <= -Step {
			t.Errorf("%v is overshot by %v", delay, -left)
		}
	}
}
