package nsq

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit/envelope"
	"github.com/mq/mq/nsq/internal/wire"
)

// maxCommand bounds an MPUB, since only replies show that a slow link makes progress.
const maxCommand = 128 << 10

var plans = sync.Pool{New: func() any { return &plan{topics: map[driver.Address]string{}} }}

// plan turns a batch into as few commands as it can.
type plan struct {
	entries  []entry
	heads    []byte // the envelopes, without their bodies
	commands []int  // where in entries each command starts
	request  wire.Request
	topics   map[driver.Address]string
}

type entry struct {
	message        *driver.Outgoing
	topic          string
	delay          time.Duration
	headAt, headTo int
}

func (e *entry) size() int64 { return int64(e.headTo - e.headAt + len(e.message.Body)) }

// admit takes in the messages that n can store, and fails the others.
func (p *plan) admit(c *cluster, n *node, batch []*driver.Outgoing) {
	var (
		to      driver.Address
		topic   string
		bare    bool
		maxSize = n.limits[wire.MaxMsgSize].Load()
	)
	for _, m := range batch {
		if m.To != to {
			to, topic, bare = m.To, p.topicFor(c, n, m.To), c.goesBare(m.To)
		}
		e := entry{message: m, topic: topic, headAt: len(p.heads)}
		if m.Spare {
			e.topic = c.spareOf(to)
		}
		if !bare {
			p.heads = envelope.Append(p.heads, &m.Message)
		} else if m.Err = vetBare(m); m.Err != nil {
			continue
		}
		e.headTo = len(p.heads)
		if e.size() > maxSize && m.Salvage {
			p.salvage(&e, maxSize)
		}
		if e.size() > maxSize {
			m.Err = fmt.Errorf("%w: the message takes %d bytes, and the max-msg-size of %v is %d", driver.ErrTooLarge, e.size(), n, maxSize)
			continue
		}
		// DPUB's timer starts only when the message reaches a channel, which on a
		// topic without one could be far too late. There the first consumer defers it.
		if !m.DueAt.IsZero() && n.hasAnyChannel(topic) {
			early := lead
			if e.headAt == e.headTo { // no consumer can time the rest of a bare body's delay
				early = 0
			}
			e.delay = n.brokerWait(time.Until(m.DueAt), early)
		}
		p.entries = append(p.entries, e)
	}
}

// salvage makes the last entry fit if it can, by leaving out the library's headers,
// then all of them, and at last the envelope.
func (p *plan) salvage(e *entry, maxSize int64) {
	m := e.message.Message
	own := maps.Clone(m.Headers)
	maps.DeleteFunc(own, func(name, _ string) bool { return strings.HasPrefix(name, driver.ReservedPrefix) })
	for _, m.Headers = range []map[string]string{own, nil} {
		p.heads = envelope.Append(p.heads[:e.headAt], &m)
		if e.headTo = len(p.heads); e.size() <= maxSize {
			return
		}
	}
	if _, err := envelope.Open(m.Body); errors.Is(err, envelope.ErrBare) && len(m.Body) > 0 {
		p.heads, e.headTo = p.heads[:e.headAt], e.headAt
	}
}

// topicFor derives a name, which may take a hash, only once for a batch.
func (p *plan) topicFor(c *cluster, n *node, to driver.Address) string {
	topic, known := p.topics[to]
	if !known {
		topic = c.routeTo(to)
		if p.topics[to] = topic; c.TraitsOf(to.Topic).NoGroups {
			c.sweepSoon(n, topic)
		}
	}
	return topic
}

// encode writes the request, and reports whether there is anything in it.
func (p *plan) encode(n *node) bool {
	slices.SortStableFunc(p.entries, func(a, b entry) int {
		if a.topic == b.topic {
			return cmp.Compare(a.delay, b.delay)
		}
		return strings.Compare(a.topic, b.topic)
	})
	maxBody := min(n.limits[wire.MaxBodySize].Load(), maxCommand)
	for start := 0; start < len(p.entries); {
		run := sharingCommand(p.entries[start:], maxBody)
		if first, topic := run[0], n.settings.topics.Native(run[0].topic); len(run) == 1 {
			p.request.Publish(topic, first.delay, p.heads[first.headAt:first.headTo], first.message.Body)
		} else {
			p.request.Begin(topic, len(run))
			for _, e := range run {
				p.request.Add(p.heads[e.headAt:e.headTo], e.message.Body)
			}
			p.request.End()
		}
		p.commands = append(p.commands, start)
		start += len(run)
	}
	return len(p.commands) > 0
}

// sharingCommand returns the first entries that fit one MPUB, or the first alone.
func sharingCommand(entries []entry, maxBody int64) []entry {
	size := int64(4) // the count
	for i := range entries {
		e := &entries[i]
		if size += 4 + e.size(); size > maxBody || e.delay > 0 || e.topic != entries[0].topic {
			return entries[:max(i, 1)]
		}
	}
	return entries
}

// messages returns those of the commands from first to before last.
func (p *plan) messages(first, last int) []*driver.Outgoing {
	bounds := append(slices.Clone(p.commands), len(p.entries))
	var messages []*driver.Outgoing
	for _, e := range p.entries[bounds[first]:bounds[last]] {
		messages = append(messages, e.message)
	}
	return messages
}

func (p *plan) reset() {
	clear(p.entries)
	clear(p.topics)
	p.entries, p.heads, p.commands = p.entries[:0], p.heads[:0], p.commands[:0]
	p.request.Reset()
}
