// Package ladder spells a delay as a path through queues of fixed TTL.
//
// RabbitMQ expires only the head of a queue, so each queue, or rung, holds one
// delay. A delay is written as a clock shows it, and each digit that is not zero
// is a rung: 2 min 7.3 s waits in "2m", "7s" and "300ms". The digits and the
// destination make up the routing key.
package ladder

import (
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// Step is the finest rung.
	Step = 25 * time.Millisecond
	// Longest is the longest path. A message that must wait longer arrives early.
	Longest = 13*month - Step

	day   = 24 * time.Hour
	month = 30 * day
)

// Level is one digit's place.
type Level int

// Levels is how many there are, from the longest unit to the shortest.
const Levels Level = 6

var levels = [Levels]struct {
	name   string
	unit   time.Duration
	digits int
	// round are digits past the last, which save a common delay its second hop.
	round []int
	// coarse are the digits that [Rung.IsCoarse] holds for.
	coarse []int
	// A rung is named in these terms.
	symbol string
	scale  int
}{
	{"months", month, 12, nil, []int{1, 3}, "d", 30},
	{"days", day, 29, []int{365}, []int{1, 2, 7}, "d", 1},
	{"hours", time.Hour, 23, []int{36}, []int{1, 2, 4, 12}, "h", 1},
	{"minutes", time.Minute, 59, []int{90}, []int{1, 2, 5, 15}, "m", 1},
	{"seconds", time.Second, 59, []int{90}, []int{1, 2, 4, 8, 15, 30}, "s", 1},
	{"milliseconds", Step, 39, []int{60, 100}, []int{4, 10, 20}, "ms", 25},
}

func (l Level) String() string { return levels[l].name }

// Rung is one queue of the ladder.
type Rung struct {
	Level Level
	Digit int
	// Urgent rungs are for priorities above [UsualPriority]. RabbitMQ 4 puts those at the head
	// of a quorum queue, where they would keep others that are due from expiring.
	Urgent bool
}

// UsualPriority is the highest that a quorum queue does not put first.
const UsualPriority = 4

// Rungs lists all but the urgent ones.
func Rungs() (all []Rung) {
	for level := range Levels {
		for digit := range levels[level].digits {
			all = append(all, Rung{Level: level, Digit: digit + 1})
		}
		for _, digit := range levels[level].round {
			all = append(all, Rung{Level: level, Digit: digit})
		}
	}
	return all
}

// TTL is how long a message waits on the rung.
func (r Rung) TTL() time.Duration { return time.Duration(r.Digit) * levels[r.Level].unit }

func (r Rung) String() string {
	return strconv.Itoa(r.Digit*levels[r.Level].scale) + levels[r.Level].symbol + r.mark()
}

func (r Rung) mark() string {
	if r.Urgent {
		return "-urgent"
	}
	return ""
}

// IsCoarse reports whether r is one of a few that are each about twice the last.
func (r Rung) IsCoarse() bool { return slices.Contains(levels[r.Level].coarse, r.Digit) }

// FirstPattern matches the keys of the paths that start on r.
func (r Rung) FirstPattern() string { return r.pattern("0.") }

// Pattern matches the keys of the paths that pass r.
func (r Rung) Pattern() string { return r.pattern("*.") }

func (r Rung) pattern(above string) string {
	return strings.Repeat(above, int(r.Level)) + strconv.Itoa(r.Digit) + r.mark() + strings.Repeat(".*", int(Levels-r.Level))
}

// Word turns a name with no "~" into one word of a routing key.
func Word(name string) string { return strings.ReplaceAll(name, ".", "~") }

// PatternFor matches the keys of all paths to a destination, which is a [Word] or "*".
func PatternFor(destination string) string { return strings.Repeat("*.", int(Levels)) + destination }

// Path has a digit for each level. The zero Path waits nowhere.
type Path struct {
	digits [Levels]int
	urgent bool
}

// Urgent returns the same way over the urgent rungs.
func (p Path) Urgent() Path { return Path{p.digits, p != Path{}} }

// IsUrgent reports whether p came from [Path.Urgent].
func (p Path) IsUrgent() bool { return p.urgent }

// For returns the shortest path that takes at least delay, up to [Longest].
func For(delay time.Duration) (p Path) {
	if delay <= 0 {
		return p
	}
	delay = (min(delay, Longest) + Step - 1).Truncate(Step)
	for level, l := range levels {
		if delay%l.unit == 0 && slices.Contains(l.round, int(delay/l.unit)) {
			p.digits[level] = int(delay / l.unit)
			return p
		}
	}
	for level, l := range levels {
		p.digits[level], delay = int(delay/l.unit), delay%l.unit
	}
	return p
}

// Within returns a path of usable rungs that takes as much of each of delay's digits as
// it can, and in all less than a [Step] more than delay.
func Within(delay time.Duration, usable func(Rung) bool) (p Path) {
	left := (min(delay, Longest) + Step - 1).Truncate(Step)
	for level, l := range levels {
		if l.unit < time.Second && left > time.Second && p != (Path{}) {
			break // the message must go round again anyway
		}
		share := left
		if p != (Path{}) { // what a higher level will take on a later trip stays whole
			share %= levels[level-1].unit
		}
		for digit := min(int(share/l.unit), l.digits); digit > 0; digit-- {
			if usable(Rung{Level: Level(level), Digit: digit}) {
				p.digits[level], left = digit, left-time.Duration(digit)*l.unit
				break
			}
		}
	}
	return p
}

// Hops yields the path's rungs in order.
func (p Path) Hops(yield func(Rung) bool) {
	for level, digit := range p.digits {
		if digit > 0 && !yield(Rung{Level(level), digit, p.urgent}) {
			return
		}
	}
}

// Duration is the sum of the path's rungs.
func (p Path) Duration() (total time.Duration) {
	for rung := range p.Hops {
		total += rung.TTL()
	}
	return total
}

// Key returns the routing key that leads along p to a destination.
func (p Path) Key(destination string) string {
	key := make([]byte, 0, 128)
	for _, digit := range p.digits {
		key = append(strconv.AppendInt(key, int64(digit), 10), Rung{Urgent: p.urgent && digit > 0}.mark()...)
		key = append(key, '.')
	}
	return string(append(key, destination...))
}

// Expiration returns the TTL of its own that makes a message on p arrive after
// delay, or "" if the path is no longer than that. It shortens the first hop,
// where the message can be held up only until the rung's own TTL.
func (p Path) Expiration(delay time.Duration) string {
	var first, total time.Duration
	for rung := range p.Hops {
		first, total = max(first, rung.TTL()), total+rung.TTL()
	}
	// The broker's clock counts whole milliseconds, so one is left to spare.
	excess := (total - max(delay, 0)).Milliseconds() - 1
	if excess <= 0 {
		return ""
	}
	return strconv.FormatInt(max(first.Milliseconds()-excess, 1), 10)
}
