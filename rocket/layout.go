package rocket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// layout lists the queues that a topic's keys hash over, sorted by broker. It is
// decided once, from the queues that the topic has then. A key that moved could
// overtake itself, so no outage, drain or added queue changes it.
type layout []block

// block is one broker's part of a layout.
type block struct {
	broker  string // empty if it is not known
	queues  int
	retired bool
}

// layoutOf returns the queues that can be written now, in the stock client's order.
func layoutOf(shares map[string]share) (l layout) {
	for _, name := range slices.Sorted(maps.Keys(shares)) {
		if queues := shares[name].writes; queues > 0 {
			l = append(l, block{broker: name, queues: queues})
		}
	}
	return l
}

// String is the form that is recorded, such as "b0:8;b1:8".
func (l layout) String() string {
	var parts []string
	for _, s := range l {
		parts = append(parts, fmt.Sprint(s.broker, ":", s.queues))
	}
	return strings.Join(parts, ";")
}

// listItems splits a list that an operator has typed.
func listItems(list string) []string {
	return strings.FieldsFunc(list, func(c rune) bool { return c == ';' || c == ',' || unicode.IsSpace(c) })
}

func parseLayout(text string) (l layout, ok bool) {
	items := listItems(strings.ReplaceAll(text, ":", " "))
	for pair := range slices.Chunk(items, 2) {
		queues, err := strconv.Atoi(pair[len(pair)-1])
		if len(pair) < 2 || err != nil || queues < 1 || queues > maxListedQueues || l.has(pair[0]) {
			return nil, false
		}
		l = append(l, block{broker: pair[0], queues: queues})
	}
	slices.SortFunc(l, func(a, b block) int { return cmp.Compare(a.broker, b.broker) })
	return l, len(l) > 0
}

func (l layout) has(broker string) bool {
	return slices.ContainsFunc(l, func(s block) bool { return s.broker == broker })
}

func (l layout) size() (queues int) {
	for _, s := range l {
		queues += s.queues
	}
	return queues
}

// serving leaves out the brokers that are retired.
func (l layout) serving() layout {
	return slices.DeleteFunc(slices.Clone(l), func(s block) bool { return s.retired })
}

// away names a broker of the layout that is neither retired nor among those that are up.
func (l layout) away(up []string) (broker string, found bool) {
	for _, s := range l.serving() {
		if !slices.Contains(up, s.broker) {
			return s.broker, true
		}
	}
	return "", false
}

// home is the queue of the keys that have one hash. Its broker is nil if no name
// server lists that.
type home struct {
	target
	brokerName string
	writable   bool
}

// homes has an entry for each queue of the layout. The keys of a queue that is
// gone for good are dealt among the rest, and no other key moves.
func (l layout) homes(shares map[string]share) []home {
	var all, serving []home
	var vacant []int
	for _, s := range l {
		listed := shares[s.broker]
		for queue := range s.queues {
			if listed.queues > 0 {
				queue %= listed.queues
			}
			h := home{target{listed.broker, queue}, s.broker, queue < listed.writes}
			if s.retired {
				vacant = append(vacant, len(all))
			} else {
				serving = append(serving, h)
			}
			all = append(all, h)
		}
	}
	if len(serving) == 0 {
		return nil
	}
	for _, i := range vacant {
		all[i] = serving[i%len(serving)]
	}
	return all
}

// records is what the name servers' store says of a topic.
type records struct {
	layout  layout // nil if there is none
	lacking bool   // see [holding]
	retired []string
	// garbled says that the layout has been set to something else.
	garbled error
}

func (t *topic) layoutRecord() record { return record{layouts, t.name} }

func (t *topic) readRecords(ctx context.Context) (found records, err error) {
	var answers [2]holding
	if err := driverkit.Each([]record{t.layoutRecord(), retiredBrokers}, func(i int, r record) (err error) {
		answers[i], err = t.client.recall(ctx, r)
		return err
	}); err != nil {
		return found, err
	}
	found.lacking, found.retired = answers[0].lacking, listItems(strings.Join(answers[1].values, ";"))
	values := answers[0].values
	if last := t.recorded.Load(); len(values) == 0 && last != nil { // the name servers have lost their disks
		values = []string{*last}
	}
	for _, value := range values { // where they differ, every client picks the same
		l, ok := parseLayout(value)
		if !ok {
			found.garbled = fmt.Errorf("%w: the layout of topic %q is recorded as %q; set one such as: %s",
				driver.ErrUnavailable, t.name, value, t.layoutRecord().command("BROKER:8;BROKER:8"))
		} else if l.size() > found.layout.size() {
			found.layout = l
		}
	}
	for i := range found.layout {
		found.layout[i].retired = slices.Contains(found.retired, found.layout[i].broker)
	}
	return found, nil
}

func (t *topic) recordLayout(ctx context.Context, l layout) error {
	text := l.String()
	err := t.client.remember(ctx, t.layoutRecord(), text)
	if err == nil {
		t.recorded.Store(&text)
	}
	return err
}

// errUnrecorded comes with a layout that other clients may not share.
var errUnrecorded = errors.New("the layout cannot be recorded")

// settleLayout returns the topic's layout, and records it where that is still to
// do. It may add to shares.
func (t *topic) settleLayout(ctx context.Context, shares map[string]share, found records) (layout, error) {
	if found.garbled != nil {
		return nil, nil
	}
	if t.Internal {
		return t.growLayout(ctx, shares, found)
	}
	if len(found.layout.serving()) > 0 {
		if found.lacking {
			return found.layout, t.recordLayout(ctx, found.layout)
		}
		t.recorded.Store(new(found.layout.String()))
		return found.layout, nil
	}
	if stamped := stampedLayout(shares); found.layout == nil && stamped != nil {
		if found.lacking && !stamped.has("") {
			return stamped, t.recordLayout(ctx, stamped)
		}
		return stamped, nil
	}
	if !found.lacking && found.layout == nil {
		if l, noted := t.notedLayout(ctx, shares); noted {
			return l, nil
		}
		return t.rememberedLayout(shares), errUnrecorded
	}
	if len(shares) < len(t.client.knownBrokers()) { // someone may be creating it, broker by broker
		if err := driverkit.Sleep(ctx, settling); err != nil {
			return nil, explain(err, fmt.Sprintf("waiting for topic %q", t.name))
		}
		more, _ := t.client.listShares(ctx, t.name) // the first answer stands without it
		maps.Copy(shares, more)
	}
	l := slices.DeleteFunc(layoutOf(shares), func(s block) bool { return slices.Contains(found.retired, s.broker) })
	if len(l) == 0 {
		return nil, nil
	}
	return l, t.recordLayout(ctx, l)
}

// growLayout is settleLayout for the library's own topics. They promise no order,
// so theirs takes in each new broker, and tells a reader which ones are away.
func (t *topic) growLayout(ctx context.Context, shares map[string]share, found records) (layout, error) {
	if found.layout == nil && !found.lacking {
		return nil, nil
	}
	l := slices.Clone(found.layout)
	for name, s := range shares {
		if !l.has(name) && s.queues > 0 {
			l = append(l, block{name, s.queues, slices.Contains(found.retired, name)})
		}
	}
	slices.SortFunc(l, func(a, b block) int { return cmp.Compare(a.broker, b.broker) })
	if len(l) > len(found.layout) || found.lacking && len(l) > 0 {
		return l, t.recordLayout(ctx, l)
	}
	return l, nil
}
