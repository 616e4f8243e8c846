package nsq

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// A topic hands all that it keeps to its first channel, even an ephemeral one,
// which drops what passes --mem-queue-size and takes the rest with it when it goes.
// So where a topic may have no group, a private receiver brings a [saver].

// deletionTime is how long a running nsqd is given to delete an ephemeral channel.
const deletionTime = 50 * time.Millisecond

// preparePrivate fails unless the subscriber may make its ephemeral channel. It returns
// a saver if that channel may be all that the topic has.
func (w *subscriber) preparePrivate(ctx context.Context) (*saver, error) {
	if w.cutoff == 0 {
		if err := w.findCutoff(ctx); err != nil {
			return nil, err
		}
	}
	topic := w.queue.topic
	if !w.conn.hasBacklogTopic(w.intake.Topic) || w.conn.isBroadcastOnly(topic) {
		return nil, nil
	}
	server, here, unseen := w.conn.inspect(ctx, w.node, topic)
	if len(here.groups()) > 0 {
		return nil, nil
	}
	if groups := append(w.conn.groupsOnNodes(ctx, topic), w.conn.groupsOf(topic)...); len(groups) > 0 {
		return nil, driverkit.Each(distinct(groups), func(_ int, group string) error { return w.node.create(ctx, queue{topic, group}) })
	}

	w.server = nil
	remedy := fmt.Sprintf("if no group is ever to read it, add %s=%s to the URL", keyBroadcastOnly, topic)
	switch {
	case w.intake.Guest && errors.Is(unseen, driver.ErrUnsupported):
		return nil, fmt.Errorf("a watcher would take what topic %s may be keeping for its first group; %s. Otherwise mq must look first: %w", topic, remedy, unseen)
	case w.intake.Guest && unseen == nil:
		return nil, fmt.Errorf("%w: topic %s has no group yet, so nsqd would give a watcher the messages that it keeps for the first; create the group first, or %s",
			driver.ErrUnsupported, topic, remedy)
	case unseen != nil && (w.intake.Guest || len(w.conn.nsqdHTTP) > 0 && driver.Retryable(unseen)):
		return nil, unseen
	case unseen != nil: // an address that nsqlookupd lists may never be within reach
		return newSaver(w.joinedAt, -1), nil
	}
	w.server = &server
	if len(here.Channels) > 0 || here.Depth == 0 {
		return newSaver(w.joinedAt, 0), nil
	}
	if w.node.wasCutOff(w.intake.Address) { // what waits was published to the broadcast
		return newSaver(w.joinedAt, -1), nil
	}
	size, err := getJSON[int64](ctx, w.conn.web, server, "config/mem_queue_size", nil, driver.Secret{})
	if err != nil {
		size = stockMemQueueSize
	}
	if here.Depth > safeBacklog(size) {
		return nil, fmt.Errorf("%w: %v keeps %d messages of topic %s for its first group, more than a broadcast can save with a --mem-queue-size of %d; create the group first, or %s",
			driver.ErrUnsupported, w.node, here.Depth, topic, size, remedy)
	}
	return newSaver(w.joinedAt, here.Depth), nil
}

// findCutoff finds when the receiver started, on the node's clock. Messages from cutoff
// on are for it, and those before joinedAt for a group. The two differ if that is in doubt.
func (w *subscriber) findCutoff(ctx context.Context) error {
	stamp, doubt, err := w.node.recentStamp(ctx)
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.started.IsZero() { // the node has joined late
		stamp -= int64(time.Since(w.started))
	}
	w.cutoff, w.joinedAt = stamp, stamp+int64(doubt)
	return nil
}

func (s *settings) isBroadcastOnly(topic string) bool {
	return slices.ContainsFunc(s.broadcastOnly, func(pattern string) bool {
		matches, _ := path.Match(pattern, topic) // readSettings has checked it
		return matches
	})
}

// noteCutOff records whether a broadcast has lost n, and is yet to come back. That
// outlasts its receiver, which mq replaces when it has lost every node.
func (n *node) noteCutOff(broadcast driver.Address, cutOff bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if cutOff {
		n.cutOff[broadcast] = true
	} else {
		delete(n.cutOff, broadcast)
	}
}

func (n *node) wasCutOff(broadcast driver.Address) bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.cutOff[broadcast]
}

// deletePrivateChannel returns once the topic keeps its messages again. nsqd deletes
// the channel by itself when its client has gone, but goes on filling it until then.
func (w *subscriber) deletePrivateChannel(ctx context.Context) {
	if w.server != nil && w.conn.command(ctx, *w.server, "channel/delete", w.queue) == nil {
		return
	}
	// Nothing on TCP shows that it has. A login shows that it has had the chance.
	_ = w.source.close(errClosed)
	if socket, err := w.node.dial(ctx, w.conn.login()); err == nil {
		socket.Close()
		_ = driverkit.Sleep(ctx, deletionTime)
	}
}
