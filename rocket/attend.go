package rocket

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// attend sets up all that a receiver needs, and returns its group.
func (c *conn) attend(ctx context.Context, intake driver.Intake) (g *group, err error) {
	if intake.Mode == driver.Private {
		g = c.listenersAt(intake.Topic)
		var r *route
		if r, _, err = g.open(ctx, g.topic, nil, onFirstUse); err == nil && g.own != g.topic {
			err = g.openLabels(ctx, r)
		}
	} else {
		g = c.groupAt(intake.Address)
		g.expects = &expectation{mode: intake.Mode, fixes: !intake.Guest}
		err = g.declare(ctx, onFirstUse)
	}
	if err != nil {
		return nil, err
	}
	err = g.checkDestinations(ctx, intake)
	if errors.Is(err, errNoMaster) { // a replica can be read meanwhile
		err = nil
	}
	return g, err
}

// checkDestinations makes sure of the topics that the subscription will send to, so
// that a missing one fails now, and not the first retry.
func (g *group) checkDestinations(ctx context.Context, intake driver.Intake) error {
	var probes []driver.Outgoing
	if intake.Mode != driver.Private {
		probes = append(probes, driver.Outgoing{To: intake.Address, Message: driver.Message{DueAt: time.Now().Add(time.Hour)}})
	}
	if intake.DeadLetters != (driver.Address{}) {
		probes = append(probes, driver.Outgoing{To: intake.DeadLetters})
		g.client.topicFor(intake.DeadLetters).serve(g.topic)
	}
	for _, probe := range probes {
		if _, err := g.client.topicFor(probe.To).ensure(ctx, g.topic.route.Load(), onFirstUse); err != nil {
			return err
		}
		if err := g.client.Vet(ctx, &probe); err != nil {
			return err
		}
	}
	return nil
}

// settleOn readies the group on a broker that a member is joining. That may be
// one that was away, or did not exist, when the group was declared: it stores no
// offset until a pull has created the group there.
func (g *group) settleOn(ctx context.Context, s *session) error {
	if s.replica && g.expects != nil && g.expects.mode == driver.Ordered {
		// Its locks are not the master's, so two members could have one queue.
		return fmt.Errorf("%w: broker %s has only a replica, and an ordered group waits for its master", driver.ErrUnavailable, s.broker.name)
	}
	here := slices.DeleteFunc(g.topics(), func(t *topic) bool {
		r := t.route.Load()
		return r == nil || r.shareOf(s.broker).reads == 0
	})
	err := driverkit.Each(here, func(_ int, t *topic) error { return s.checkRead(ctx, t.name, g.name) })
	if err == nil && g.expects != nil && slices.Contains(here, g.topic) {
		_, err = g.fixMode(ctx, []*session{s}, 0)
	}
	if remoting.Refused(err, remoting.NoSuchTopic) {
		return nil // the member's first pull finds that it was deleted
	}
	return err
}
