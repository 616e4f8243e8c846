package rocket

import (
	"context"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
)

// A message for one private receiver has that one's label as its tag, so that the broker
// sends it to no other. No filter of the broker's would also let through the messages
// that are for all, so the labelled ones have a topic of their own.
const (
	labelsKind = "labels"

	// headerTag has the tag that the label has taken the place of.
	headerTag = driver.ReservedPrefix + "tag"

	// denialLife is how long a publisher that may not write that topic does without it.
	denialLife = time.Minute
)

// labelsOf returns where the messages for a topic's single receivers are.
func labelsOf(topic string) driver.Address {
	return driver.Address{Topic: driver.Derive(labelsKind, topic)}
}

// newQueues is how many a broker is to create the topic with. Each receiver would pull all
// of those for labelled messages.
func (t *topic) newQueues() int {
	if driver.KindOf(t.name) == labelsKind {
		return 1
	}
	return t.client.queues
}

func (c *conn) isLabelled(m *driver.Outgoing) bool {
	return m.To.Group != "" && c.cfg.TraitsOf(m.To.Topic).Addressed
}

// Addressable implements [driver.Addressee].
func (r *receiver) Addressable() bool { return r.mode == driver.Private && r.own != r.topic }

// openLabels readies a private receiver's topic for labelled messages. It does without
// one that its account may not create or read.
func (g *group) openLabels(ctx context.Context, beside *route) error {
	_, _, err := g.open(ctx, g.own, beside, onFirstUse)
	if isDenial(err) {
		g.own = g.topic
		return nil
	}
	return err
}

// relabelled is a message as it is stored in place of a labelled one.
type relabelled struct {
	driver.Outgoing
	original *driver.Outgoing
	complete bool
}

// Complete passes on any result but a denial.
func (m *relabelled) Complete(err error) {
	if m.complete = !isDenial(err); m.complete {
		m.original.Err = err
		m.original.Complete()
	}
}

// publishLabelled sends a labelled message to all the topic's receivers if this account
// may not send it to one.
func (c *conn) publishLabelled(ctx context.Context, batch []*driver.Outgoing) {
	batch = slices.Clone(batch)
	var copies []*relabelled
	for i, m := range batch {
		if !c.isLabelled(m) {
			continue
		}
		copied := &relabelled{Outgoing: *m, original: m}
		copied.To.Group, copied.Completer = "", copied
		if to := labelsOf(m.To.Topic); time.Now().UnixNano() > c.topicFor(to).deniedUntil.Load() {
			if copied.To, copied.Tag = to, m.To.Group; m.Tag != "" {
				copied.Headers = stored.With(m.Headers, map[string]string{headerTag: m.Tag})
			}
		}
		batch[i], copies = &copied.Outgoing, append(copies, copied)
	}
	c.Publish(ctx, batch)
	var denied []*driver.Outgoing
	for _, m := range copies {
		switch {
		case m.complete:
		case isDenial(m.Err) && m.To.Topic != m.original.To.Topic:
			c.topicFor(m.To).deniedUntil.Store(time.Now().Add(denialLife).UnixNano())
			denied = append(denied, m.original)
		default:
			m.original.Err = m.Err
		}
	}
	if len(denied) > 0 {
		c.publishLabelled(ctx, denied)
	}
}

// labelled reports whether the queue's messages are.
func (q *queue) labelled() bool {
	r := q.member.receiver
	return r.Addressable() && q.topic == r.own.name
}

// unlabel gives a message its own tag back, and reports whether it is for this
// receiver. The broker compares only the hashes of tags.
func (r *receiver) unlabel(d *driver.Delivery) bool {
	label := d.Tag
	d.Tag = d.Headers[headerTag]
	delete(d.Headers, headerTag)
	return label == r.label
}
