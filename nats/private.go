package nats

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// trimEvery is how often a broadcast subscriber looks after its topic.
var trimEvery = privateLifetime / 6

// keepPrivate shows the server that the receiver lives, even while it takes no messages,
// by a request that no message is small enough for.
func (r *receiver) keepPrivate(ctx context.Context) {
	trimmed := r.group.own.CachedInfo().State.LastSeq
	trims := !r.intake.Guest && !r.conn.cfg.TraitsOf(r.intake.Topic).NoGroups
	for driverkit.Sleep(ctx, trimEvery) == nil {
		for _, c := range r.group.consumers {
			_ = r.socket.PublishRequest(c.nextSubject(), r.socket.NewInbox(), []byte(`{"batch":1,"max_bytes":1,"expires":1000000}`))
		}
		if !trims {
			continue
		}
		after := trimmed
		through, err := call(ctx, r.conn, "trim topic "+r.intake.Topic, func(ctx context.Context, a api) (uint64, error) {
			return a.trim(ctx, r.group.layout, after)
		})
		if errors.Is(err, driver.ErrDenied) {
			r.conn.cfg.Logger.Warn("mq: a topic with only broadcast subscribers will grow", "topic", r.intake.Topic, "error", err)
		}
		trimmed, trims = max(trimmed, through), err == nil || driver.Retryable(err)
	}
}

// trim keeps a topic that has only broadcast subscribers from growing. It removes what
// all of them have finished, but nothing up to the sequence after: that was published
// while none was there, and waits for a group.
func (a api) trim(ctx context.Context, l layout, after uint64) (through uint64, err error) {
	stream, err := lookUp(ctx, a.js.Stream, l.stream)
	if err != nil {
		return 0, err
	}
	through = stream.CachedInfo().State.LastSeq
	if stream.CachedInfo().Config.Retention != jetstream.LimitsPolicy {
		return through, nil // the server does this while there is a group
	}
	list, listed := stream.ListConsumers(ctx), map[string]bool{}
	for info := range list.Info() {
		switch listed[info.Name] = true; {
		case info.Name == keeperName: // left by a group that has been deleted
		case !strings.HasSuffix(info.Name, privateSuffix):
			through = 0
		case info.NumPending > 0 || info.NumAckPending > 0:
			through = min(through, max(info.AckFloor.Stream, info.Config.OptStartSeq-1))
		}
	}
	// The list leaves out a consumer that has no leader, and may repeat another in its place.
	if err := list.Err(); err != nil || len(listed) < stream.CachedInfo().State.Consumers || through <= after {
		return 0, err
	}
	for next, first := uint64(1), true; ; first = false {
		m, err := stream.GetMsg(ctx, next, jetstream.WithGetMsgSubject(l.all))
		switch {
		case errors.Is(err, jetstream.ErrMsgNotFound), err == nil && m.Sequence > through:
			return through, nil
		case err != nil:
			return 0, err
		case first && m.Sequence > after:
			return through, stream.Purge(ctx, jetstream.WithPurgeSubject(l.all), jetstream.WithPurgeSequence(through+1))
		case m.Sequence > after:
			_ = stream.DeleteMsg(ctx, m.Sequence) // another subscriber may have been first
		}
		next = max(m.Sequence, after) + 1
	}
}

func (r *receiver) deletePrivate(ctx context.Context) error {
	if r.socket.Broken() {
		return nil // they expire
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	_ = r.conn.do(ctx, "leave topic "+r.intake.Topic, func(ctx context.Context, a api) error {
		return driverkit.Each(r.group.consumers, func(_ int, c consumer) error { return a.js.DeleteConsumer(ctx, c.Stream, c.Name) })
	})
	return nil
}
