package mqtest

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/mq/mq"
)

const (
	markerPrefix = "marker-"

	// markerCount keys leave none of a topic's queues without a marker.
	markerCount = 32
)

// arrival is a delivery as its handler first saw it.
type arrival struct {
	mq.Message
	topic, group          string
	attempts, maxAttempts int
	timestamp, dueAt      time.Time
	deadLetter            *mq.DeadLetter
	at                    time.Time
}

// group records what the members of one group are given.
type group struct {
	t           *trial
	topic, name string
	handle      mq.HandlerFunc // nil finishes everything

	// The member that joined last.
	client *client
	sub    mq.Subscription

	mu       sync.Mutex
	arrivals []arrival
	counts   map[string]int // by ID, markers included
}

// newGroup returns a group that has no member yet.
func (t *trial) newGroup(topic, name string, handle mq.HandlerFunc) *group {
	return &group{t: t, topic: topic, name: name, handle: handle, counts: map[string]int{}}
}

// consume returns a group with c as its member.
func (c *client) consume(topic, name string, handle mq.HandlerFunc, opts ...mq.SubscribeOption) *group {
	c.t.Helper()
	g := c.t.newGroup(topic, name, handle)
	g.join(c, opts...)
	return g
}

// consumeDead reads the dead letters of g.
func (c *client) consumeDead(g *group) *group {
	c.t.Helper()
	return c.consume(mq.DeadLetterTopic(g.topic, g.name), audit, nil)
}

func (g *group) join(c *client, opts ...mq.SubscribeOption) mq.Subscription {
	g.t.Helper()
	// The context must bound this call alone.
	ctx, cancel := context.WithCancel(g.t.ctx)
	defer cancel()
	sub, err := c.Subscribe(ctx, g.topic, g.name, g, opts...)
	g.t.must(err, "Subscribe")
	g.client, g.sub = c, sub
	return sub
}

func (g *group) HandleMessage(ctx context.Context, d *mq.Delivery) error {
	a := arrival{d.Message, d.Topic, d.Group, d.Attempts, d.MaxAttempts, d.Timestamp, d.DueAt(), d.DeadLetter, time.Now()}
	a.Body, a.Headers = bytes.Clone(d.Body), maps.Clone(d.Headers)
	isMarker := strings.HasPrefix(d.ID, markerPrefix)

	g.mu.Lock()
	g.counts[d.ID]++
	if !isMarker {
		g.arrivals = append(g.arrivals, a)
	}
	g.mu.Unlock()

	if isMarker || g.handle == nil {
		return nil
	}
	return g.handle(ctx, d)
}

// all returns the arrivals so far, in order.
func (g *group) all() []arrival {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.arrivals)
}

// of returns the arrivals of one message.
func (g *group) of(id string) []arrival {
	return slices.DeleteFunc(g.all(), func(a arrival) bool { return a.ID != id })
}

func (g *group) total() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.arrivals)
}

func (g *group) count(id string) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.counts[id]
}

// awaitTotal waits for n arrivals of any messages.
func (g *group) awaitTotal(n int) []arrival {
	g.t.Helper()
	if !g.t.reaches(n, g.total) {
		g.t.Fatalf("%s got %d deliveries, want %d", g.name, g.total(), n)
	}
	return g.all()
}

// await waits until each message has arrived as often as it is listed.
func (g *group) await(ids ...string) {
	g.t.Helper()
	want := tally(ids)
	missing := slices.Collect(maps.Keys(want))
	arrived := g.t.reaches(len(ids), func() int {
		g.mu.Lock()
		defer g.mu.Unlock()
		missing = slices.DeleteFunc(missing, func(id string) bool { return g.counts[id] >= want[id] })
		owed := 0
		for _, id := range missing {
			owed += want[id] - g.counts[id]
		}
		return len(ids) - owed
	})
	if !arrived {
		g.t.Fatalf("%s never got %s", g.name, some(missing))
	}
}

// expect waits for ids, as await does, and shows that nothing else arrives.
func (g *group) expect(ids ...string) {
	g.t.Helper()
	g.await(ids...)
	g.catchUp(mq.Message{})
	g.expectNoMoreThan(ids...)
}

// catchUp sends markers shaped like the given message down the topic, and waits
// for them. What was on its way before has then arrived too.
func (g *group) catchUp(like mq.Message) {
	g.t.Helper()
	markers := numbered(markerPrefix+uniqueName(), markerCount)
	for i := range markers {
		markers[i].Key, markers[i].Tag, markers[i].Delay = fmt.Sprint(i), like.Tag, like.Delay
	}
	g.await(g.client.publish(g.topic, markers...)...)
}

func (g *group) expectNoMoreThan(ids ...string) {
	g.t.Helper()
	allowed := tally(ids)
	var extra []string
	for _, a := range g.all() {
		if allowed[a.ID]--; allowed[a.ID] < 0 {
			extra = append(extra, a.ID)
		}
	}
	if len(extra) > 0 {
		g.t.Errorf("%s got too many deliveries: %s", g.name, some(extra))
	}
}

// expectAttempts waits for a message's deliveries, and checks how each is numbered.
func (g *group) expectAttempts(id string, want ...int) []arrival {
	g.t.Helper()
	g.await(slices.Repeat([]string{id}, len(want))...)
	arrivals := g.of(id)
	got := make([]int, len(arrivals))
	for i, a := range arrivals {
		got[i] = a.attempts
	}
	if !slices.Equal(got, want) {
		g.t.Errorf("%s came with Attempts %v, want %v", id, got, want)
	}
	return arrivals
}

// expectFirstAttempts checks that no delivery so far was counted as a retry.
func (g *group) expectFirstAttempts() {
	g.t.Helper()
	for _, a := range g.all() {
		if a.attempts != 1 {
			g.t.Fatalf("%s came with Attempts %d, want 1", a.ID, a.attempts)
		}
	}
}

func tally(ids []string) map[string]int {
	counts := make(map[string]int, len(ids))
	for _, id := range ids {
		counts[id]++
	}
	return counts
}

// some keeps a long list of IDs readable.
func some(ids []string) string {
	const shown = 8
	ids = slices.Sorted(slices.Values(ids))
	if len(ids) <= shown {
		return fmt.Sprintf("%.40q", ids)
	}
	return fmt.Sprintf("%.40q and %d more", ids[:shown], len(ids)-shown)
}
