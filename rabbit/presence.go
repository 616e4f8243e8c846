package rabbit

import (
	"context"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
)

// presenceWait is how long Subscribe waits for its member to be counted.
const presenceWait = time.Second

// presenceQueue stays empty, and has one consumer for each member of a shared group. The
// group's own queue has several, or none for one that is paused. It is a classic queue, as
// a quorum queue goes on counting the consumers of a node that has died.
func presenceQueue(group place) queue {
	return queue{name: "mq/members/" + group.stem(), mustBeSeen: true, args: amqp.Table{"x-queue-type": "classic"}}
}

func (l *layout) hasPresence(intake driver.Intake) bool {
	return intake.Mode == driver.Shared && !intake.Guest && !l.traits(intake.Topic).Internal && !l.place(intake.Address).theirs
}

// showPresence has the member counted for as long as it stays. Its messages do not depend on that.
func (m *member) showPresence(ctx context.Context, q queue) {
	tried := make(chan struct{})
	announce := sync.OnceFunc(func() { close(tried) })
	m.start(func(ctx context.Context) error {
		for tries := 1; ; tries++ {
			err := classify(m.attend(ctx, q, announce))
			if announce(); cannotCreate(err) || driverkit.Sleep(ctx, upkeep.After(tries)) != nil {
				return nil
			}
		}
	})
	ctx, cancel := context.WithTimeout(ctx, presenceWait)
	defer cancel()
	_ = wait.For(ctx, tried)
}

func (m *member) attend(ctx context.Context, q queue, counted func()) error {
	if _, err := ensure(ctx, m.wire, q); err != nil {
		return err
	}
	channel, err := m.wire.NewConsumer(ctx, ignoring{})
	if err != nil {
		return err
	}
	defer m.client.tasks.Go(channel.Close)
	if err := channel.Consume(ctx, q.name, "mq-member", 1, nil); err != nil {
		return err
	}
	counted()
	return wait.For(ctx, channel.Done())
}
