package rocket

import (
	"context"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// Stats takes what is in flight from the members' checkpoints, which have only the
// messages that have been out for some tenths of a second. The rest count as ready.
func (c *conn) Stats(ctx context.Context, address driver.Address) (driver.Stats, error) {
	g := c.groupAt(address)
	queues, err := g.queues(ctx)
	if err != nil {
		return driver.Stats{}, err
	}
	var stats driver.Stats
	sessions := sessionsOf(queues)
	if stats.Members, err = g.countMembers(ctx, sessions); err == nil {
		stats.Delayed, err = g.countDelayed(ctx, sessions)
	}
	if err != nil {
		return driver.Stats{}, explain(err, fmt.Sprintf("inspecting group %q", g.name))
	}
	counts := make([]driver.Stats, len(queues))
	err = driverkit.Each(queues, func(i int, q groupQueue) (err error) {
		counts[i], err = g.count(ctx, q, stats.Members != 0)
		return err
	})
	for _, count := range counts {
		// One queue of unknown age leaves the whole unknown.
		if count.Ready > 0 && (stats.Ready == 0 || count.Oldest.Before(stats.Oldest)) {
			stats.Oldest = count.Oldest
		}
		stats.Ready, stats.InFlight = stats.Ready+count.Ready, stats.InFlight+count.InFlight
	}
	return stats, explain(err, fmt.Sprintf("inspecting group %q", g.name))
}

// count returns one queue's Ready, InFlight and Oldest. What a checkpoint has as delivered
// is ready again if nobody is left to attend to it.
func (g *group) count(ctx context.Context, q groupQueue, attended bool) (stats driver.Stats, err error) {
	b, err := g.backlogOf(ctx, q)
	if err == nil && attended && b.held {
		err = g.markClaims(ctx, q, b.spans)
	}
	if err != nil {
		return stats, err
	}
	isOut := func(s span) bool { return s.deliveries > 0 && attended && b.held }
	for _, s := range b.spans {
		if isOut(s) {
			stats.InFlight += max(min(s.to, b.end)-max(s.from, b.first), 0)
		}
	}
	if stats.Ready = b.unfinished(b.first, b.end) - stats.InFlight; stats.Ready > 0 {
		first := b.next(b.first, func(s span) bool { return s.finished() || isOut(s) })
		if got, _ := g.look(ctx, q.session, q.queueID, first, 1); len(got.records) > 0 {
			stats.Oldest = time.UnixMilli(got.records[0].Stored)
		}
	}
	return stats, nil
}

// markClaims counts a delivery for each offer that another member has taken up.
func (g *group) markClaims(ctx context.Context, q groupQueue, spans []span) error {
	var offers []int
	for i, s := range spans {
		if s.offer != 0 {
			offers = append(offers, i)
		}
	}
	return eachOf(offers, func(i int) error {
		s := &spans[i]
		word, err := q.readOffer(ctx, q.queueID, g.name, s.offer.place())
		if word.is(s.offer.word(s.from)) && word.state() == offerClaimed {
			s.deliveries = 1
		}
		return err
	})
}

// countMembers includes stock consumers, and is -1 for a user who may not ask.
func (g *group) countMembers(ctx context.Context, sessions []*session) (int64, error) {
	members := map[string]bool{}
	for _, s := range sessions {
		clients, err := s.clients(ctx, g.members)
		for receiver := range roster(clients) {
			members[fmt.Sprint(receiver)] = true
		}
		if err == nil && !g.topic.Internal {
			clients, err = s.subscribers(ctx, g.name, g.topic.name)
			for _, client := range clients {
				members[client] = true
			}
		}
		if remoting.Refused(err, remoting.NoPermission) {
			return -1, nil
		}
		if err != nil {
			return 0, err
		}
	}
	return int64(len(members)), nil
}

// subscribers lists the stock consumers of a group, if they subscribe to a topic.
func (s *session) subscribers(ctx context.Context, group, topic string) ([]string, error) {
	clients, err := s.clients(ctx, group)
	if len(clients) == 0 {
		return nil, err
	}
	reply, err := s.ask(ctx, remoting.ListConnections, remoting.Text("consumerGroup", group))
	if remoting.Refused(err, remoting.NotOnline) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	connections, err := decodeJSON[struct{ SubscriptionTable map[string]struct{} }](reply.Body)
	if _, subscribed := connections.SubscriptionTable[topic]; !subscribed {
		return nil, err
	}
	return clients, err
}

// countDelayed adds up what the brokers' timers hold for the group's topics. It is -1
// where one has delay levels instead, or does not tell this user.
func (g *group) countDelayed(ctx context.Context, sessions []*session) (delayed int64, err error) {
	for _, s := range sessions {
		if g.client.proxied || !s.timer || s.replica {
			return -1, nil
		}
		reply, err := s.ask(ctx, remoting.GetTimerMetrics)
		if reply == nil {
			return 0, err
		}
		metrics, garbled := decodeJSON[struct {
			TimingCount map[string]struct{ Count int64 }
		}](reply.Body)
		if err != nil || garbled != nil {
			return -1, nil
		}
		for _, t := range g.topics() {
			delayed += max(metrics.TimingCount[t.name].Count, 0)
		}
	}
	return delayed, nil
}
