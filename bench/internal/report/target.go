package report

import (
	"fmt"
	"math"
	"strconv"
)

// Target says what was wanted of a result, and whether it was met.
type Target func(Result) (text string, met bool)

// Times wants ours to be factor times better than the best of the named
// entries, or than the best peer.
func Times(factor float64, m Metric, names ...string) Target {
	return func(r Result) (string, bool) {
		ours := r.Entries[0].median(m)
		rival, found := r.best(m, names)
		if !found || ours == 0 {
			return fmt.Sprintf("%.3g× in %s: not measured", factor, m.unit), false
		}
		lead, direction := m.lead(ours, rival.median(m)), ""
		if !m.higherIsBetter {
			direction = " less " + m.unit + " than"
		}
		// Rounding down keeps a near miss from looking like a hit.
		return fmt.Sprintf("%.3g×%s %s: %.2f×", factor, direction, rival.Name, math.Floor(lead*100)/100), lead >= factor
	}
}

// Bound wants ours to be as good as a fixed figure.
func Bound(limit float64, m Metric) Target {
	return func(r Result) (string, bool) {
		ours := r.Entries[0].median(m)
		return fmt.Sprintf("%s %s: %s", figure(limit), m.unit, figure(ours)), ours > 0 && m.lead(ours, limit) >= 1
	}
}

// Within wants ours to exceed the best peer's figure by no more than slack.
func Within(slack float64, m Metric) Target {
	return func(r Result) (string, bool) {
		ours := r.Entries[0].median(m)
		rival, found := r.best(m, nil)
		if !found || ours == 0 {
			return fmt.Sprintf("within %s %s: not measured", figure(slack), m.unit), false
		}
		gap := ours - rival.median(m)
		return fmt.Sprintf("within %s %s of %s: %+.2f", figure(slack), m.unit, rival.Name, gap), gap <= slack
	}
}

// NeverEarly wants no message of ours handled before it was due.
func NeverEarly(r Result) (string, bool) {
	_, early := r.Entries[0].irregular()
	return fmt.Sprintf("none early: %d", early), early == 0 && r.Entries[0].Error == ""
}

// figure has three significant digits, and commas.
func figure(x float64) string {
	if x == 0 {
		return "–"
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(x, 'e', 2, 64), 64)
	text := strconv.FormatFloat(rounded, 'f', -1, 64)
	for i := len(text) - 3; rounded >= 1000 && i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}
