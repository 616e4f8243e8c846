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

// preparePrivate returns nil if the feed may make its ephemeral channel.
func (f *feed) preparePrivate(ctx context.Context) error {
	if f.cutoff == 0 {
		cutoff, err := f.findCutoff(ctx)
		if err != nil {
			return err
		}
		f.cutoff = cutoff
	}
	if driver.KindOf(f.queue.topic) != "" || f.conn.isBroadcastOnly(f.queue.topic) {
		return nil
	}
	return f.spareBacklog(ctx)
}

// findCutoff returns the time on the node's clock from which messages are meant
// for a private receiver.
func (f *feed) findCutoff(ctx context.Context) (int64, error) {
	stamp, err := f.node.recentStamp(ctx)
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.started.IsZero() { // the node has joined late
		stamp -= int64(time.Since(f.started))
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
func (f *feed) spareBacklog(ctx context.Context) error {
	topic := f.queue.topic
	server, here, unseen := f.conn.inspect(ctx, f.node, topic)
	if len(here.groups()) > 0 {
		return nil
	}
	if groups := append(f.conn.groupsOnNodes(ctx, topic), f.conn.groupsOf(topic)...); len(groups) > 0 {
		var errs []error
		for _, group := range distinct(groups) {
			errs = append(errs, f.node.create(ctx, queue{topic, group}))
		}
		return errors.Join(errs...)
	}

	remedy := fmt.Sprintf("if no group is ever to read it, add %s=%s to the URL", keyBroadcastOnly, topic)
	switch {
	case errors.Is(unseen, driver.ErrUnsupported):
		return fmt.Errorf("a broadcast would discard what topic %s may be keeping for its first group; %s. Otherwise mq must look first: %w", topic, remedy, unseen)
	case unseen != nil:
		return unseen
	case f.intake.Guest:
		return fmt.Errorf("%w: topic %s has no group yet, so nsqd would give a watcher the messages that it keeps for the first; create the group first, or %s",
			driver.ErrUnsupported, topic, remedy)
	case f.node.wasCutOff(f.intake.Address): // what waits was published to the broadcast
	case here.Depth > 0 && len(here.Channels) == 0:
		return fmt.Errorf("%w: %v keeps %d messages of topic %s for its first group, and a broadcast would discard them; create the group first, or %s",
			driver.ErrUnsupported, f.node, here.Depth, topic, remedy)
	default:
		f.conn.Logger.Warn("mq: a broadcast's topic has no group, so the next broadcast is refused if messages are waiting; "+remedy, "on", f.node.String())
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.groupless[f.node] = server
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
func (r *receiver) deletePrivateChannel(ctx context.Context, s *source) {
	r.mu.Lock()
	server, groupless := r.groupless[s.node]
	r.mu.Unlock()
	if !groupless {
		return
	}
	if err := r.conn.web.post(ctx, server, "channel/delete", url.Values{"topic": {s.queue.topic}, "channel": {s.queue.channel}}); err != nil {
		r.conn.Logger.Warn("mq: a broadcast's channel is left for nsqd to delete", "topic", s.queue.topic, "error", err)
	}
}
