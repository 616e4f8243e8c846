package nsq

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"path"
	"slices"
	"time"

	"github.com/mq/mq/driver"
)

// A topic hands all that it keeps to its first channel, even an ephemeral one,
// which drops what passes --mem-queue-size and takes the rest with it when it goes.
// Over TCP nothing shows a backlog before it is on its way. So a private receiver
// joins a node only once that is known to be harmless.

// preparePrivate returns nil if the subscriber may make its ephemeral channel.
func (w *subscriber) preparePrivate(ctx context.Context) error {
	if w.cutoff == 0 {
		cutoff, err := w.findCutoff(ctx)
		if err != nil {
			return err
		}
		w.cutoff = cutoff
	}
	if w.conn.TraitsOf(w.queue.topic).Internal || w.conn.isBroadcastOnly(w.queue.topic) {
		return nil
	}
	return w.spareBacklog(ctx)
}

// findCutoff returns the time on the node's clock from which messages are meant
// for a private receiver.
func (w *subscriber) findCutoff(ctx context.Context) (int64, error) {
	stamp, err := w.node.recentStamp(ctx)
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.started.IsZero() { // the node has joined late
		stamp -= int64(time.Since(w.started))
	}
	return stamp, err
}

func (s *settings) isBroadcastOnly(topic string) bool {
	return slices.ContainsFunc(s.broadcastOnly, func(pattern string) bool {
		matches, _ := path.Match(pattern, topic) // readSettings has checked it
		return matches
	})
}

// spareBacklog makes sure that the node has a group for the topic, or nothing to lose.
func (w *subscriber) spareBacklog(ctx context.Context) error {
	topic := w.queue.topic
	server, here, unseen := w.conn.inspect(ctx, w.node, topic)
	if len(here.groups()) > 0 {
		return nil
	}
	if groups := append(w.conn.groupsOnNodes(ctx, topic), w.conn.groupsOf(topic)...); len(groups) > 0 {
		var errs []error
		for _, group := range distinct(groups) {
			errs = append(errs, w.node.create(ctx, queue{topic, group}))
		}
		return errors.Join(errs...)
	}

	remedy := fmt.Sprintf("if no group is ever to read it, add %s=%s to the URL", keyBroadcastOnly, topic)
	switch {
	case errors.Is(unseen, driver.ErrUnsupported):
		return fmt.Errorf("a broadcast would discard what topic %s may be keeping for its first group; %s. Otherwise mq must look first: %w", topic, remedy, unseen)
	case unseen != nil:
		return unseen
	case w.intake.Guest:
		return fmt.Errorf("%w: topic %s has no group yet, so nsqd would give a watcher the messages that it keeps for the first; create the group first, or %s",
			driver.ErrUnsupported, topic, remedy)
	case w.node.wasCutOff(w.intake.Address): // what waits was published to the broadcast
	case here.Depth > 0 && len(here.Channels) == 0:
		return fmt.Errorf("%w: %v keeps %d messages of topic %s for its first group, and a broadcast would discard them; create the group first, or %s",
			driver.ErrUnsupported, w.node, here.Depth, topic, remedy)
	default:
		w.conn.Logger.Warn("mq: a broadcast's topic has no group, so the next broadcast is refused if messages are waiting; "+remedy, "on", w.node.String())
	}
	w.groupless = &server
	return nil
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

// deletePrivateChannel returns once s's topic keeps its messages again. nsqd deletes
// the channel by itself when its client has gone, but goes on filling it until then.
func (w *subscriber) deletePrivateChannel(ctx context.Context) {
	if w.groupless == nil {
		return
	}
	if err := w.conn.web.post(ctx, *w.groupless, "channel/delete", url.Values{"topic": {w.queue.topic}, "channel": {w.queue.channel}}); err != nil {
		w.conn.Logger.Warn("mq: a broadcast's channel is left for nsqd to delete", "topic", w.queue.topic, "error", err)
	}
}
