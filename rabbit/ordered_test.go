package rabbit_test

import (
	"context"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq"
)

func TestBacklogKeepsItsOrder(t *testing.T) {
	for _, queueType := range []string{"quorum", "classic"} {
		for name, ensured := range map[string]bool{"Subscribe": false, "EnsureGroup": true} {
			t.Run(queueType+"/"+name, func(t *testing.T) {
				c, topic := open(t, sharedURL(t), mq.WithParam("queue_type", queueType)), uniqueName()
				messages, ids := numbered(700)
				publish(t, c, topic, messages[:600]...)
				if ensured {
					must(t, c.EnsureGroup(t.Context(), topic, "g"))
					publish(t, c, topic, messages[600:650]...)
				}
				attempts := subscribe(t, c, topic, "g", nil, mq.WithOrdering())
				if ensured {
					messages = messages[50:]
				}
				publish(t, c, topic, messages[600:]...)
				expectIDs(t, attempts, ids...)
			})
		}
	}
}

// A quorum queue puts returned messages behind those that were returned earlier.
func TestOrderHoldsAcrossMembersWithDifferentWindows(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url)
	must(t, c.EnsureGroup(t.Context(), topic, "g"))
	messages, ids := numbered(600)
	publish(t, c, topic, messages...)

	handled := make(chan *mq.Delivery, 2*len(messages))
	for _, window := range []int{200, 1, 3, 64} {
		var count atomic.Int64
		full := make(chan struct{})
		sub, err := c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
			if handled <- d; count.Add(1) == 50 {
				close(full)
				<-mq.Draining(ctx)
			}
			return nil
		}), mq.WithOrdering(), mq.WithConcurrency(1), mq.WithMaxInFlight(window))
		must(t, err)
		next(t, full)
		must(t, sub.Shutdown(t.Context()))
	}
	done := len(handled)
	expectIDs(t, handled, ids[:done]...)
	expectIDs(t, subscribe(t, c, topic, "g", nil, mq.WithOrdering()), ids[done:]...)
}

func TestPausedOrderedMemberBeatsTheConsumerTimeoutAndKeepsItsTurn(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url, mq.WithMessageTimeout(4*time.Second))
	first := make(chan *mq.Delivery, 100)
	sub, err := c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		first <- d
		return nil
	}), mq.WithOrdering())
	must(t, err)
	messages, ids := numbered(20)
	publish(t, c, topic, messages[0])
	expectIDs(t, first, ids[0])

	sub.Pause()
	second := subscribe(t, open(t, url), topic, "g", nil, mq.WithOrdering())
	publish(t, c, topic, messages[1:]...)
	operator := dialStock(t, url)
	until(t, "the member has handed back what it was sent", func() bool {
		state, err := operator.QueueDeclarePassive(topic+":g", true, false, false, false, nil)
		return err == nil && state.Consumers == 0 && state.Messages == len(ids)-1
	})
	sub.Resume()
	expectIDs(t, first, ids[1:]...)
	if len(second) > 0 {
		t.Errorf("the second member got %d messages", len(second))
	}
}

func TestDeletingItsMarkerFreesAGroupsMode(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url)
	subscribe(t, c, topic, "g", nil)
	must(t, c.Close())
	must(t, dialStock(t, url).ExchangeDelete("mq/mode/"+topic+":g", false, false))

	c = open(t, url)
	attempts := subscribe(t, c, topic, "g", nil, mq.WithOrdering())
	publish(t, c, topic, mq.Message{ID: "ordered"})
	expectIDs(t, attempts, "ordered")
}

// A consumer of higher priority takes the turn, as one beyond a partition would.
func TestOrderedMemberNoticesThatItsTurnHasGone(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url, mq.WithMessageTimeout(4*time.Second), mq.WithWriteTimeout(5*time.Second))
	if strings.HasPrefix(c.Capabilities().Version, "3.") {
		t.Skip("only RabbitMQ 4 moves a single active consumer by priority")
	}
	attempts := subscribe(t, c, topic, "g", nil, mq.WithOrdering())
	publish(t, c, topic, mq.Message{ID: "before"})
	expectIDs(t, attempts, "before")

	rival := dialStock(t, url)
	_, err := rival.Consume("mq/baton/"+topic+":g", "", true, false, false, false, amqp.Table{"x-priority": 1})
	must(t, err)
	until(t, "the member has stopped consuming", func() bool {
		state, err := rival.QueueDeclarePassive(topic+":g", true, false, false, false, nil)
		return err == nil && state.Consumers == 0
	})
	must(t, rival.Close())
	publish(t, c, topic, mq.Message{ID: "after"})
	expectIDs(t, attempts, "after")
}

func TestOrderedRetryOutlastsTheConsumerTimeout(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	const timeout, delay = 4 * time.Second, 9 * time.Second
	c := open(t, url, mq.WithMessageTimeout(timeout))
	first := subscribe(t, c, topic, "g", func(d *mq.Delivery) error {
		if d.ID == "1" && d.Attempts == 1 {
			return mq.RetryAfter(delay, errDeclined)
		}
		return nil
	}, mq.WithOrdering())
	messages, _ := numbered(3)
	publish(t, c, topic, messages[0])
	expectIDs(t, first, "0")
	standby := subscribe(t, open(t, url, mq.WithMessageTimeout(timeout)), topic, "g", nil, mq.WithOrdering())

	began := time.Now()
	publish(t, c, topic, messages[1:]...)
	expectIDs(t, first, "1")
	if d := next(t, first); d.ID != "1" || d.Attempts != 2 || time.Since(began) < delay || len(standby) > 0 {
		t.Errorf("got attempt %d of message %s after %v, and the standby got %d", d.Attempts, d.ID, time.Since(began), len(standby))
	}
	expectIDs(t, first, "2")
}

func TestUnfinishedBacklogStaysAheadOfNewerMessages(t *testing.T) {
	for name, interlude := range map[string]func(*testing.T, *mq.Client, mq.Subscription, string){
		"EnsureGroup": func(t *testing.T, c *mq.Client, sub mq.Subscription, topic string) {
			must(t, sub.Shutdown(t.Context()))
			must(t, c.EnsureGroup(t.Context(), topic, "g"))
		},
		"Pause": func(t *testing.T, _ *mq.Client, sub mq.Subscription, _ string) {
			time.Sleep(6 * time.Second) // for the member to hand them back, and then look at the backlog
			must(t, sub.Shutdown(t.Context()))
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, topic := open(t, sharedURL(t), mq.WithMessageTimeout(4*time.Second)), uniqueName()
			messages, ids := numbered(10)
			publish(t, c, topic, messages[:5]...)
			started, paused := make(chan *mq.Delivery, len(ids)), make(chan struct{})
			sub, err := c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
				started <- d
				<-paused
				return nil
			}), mq.WithOrdering())
			must(t, err)
			expectIDs(t, started, ids[0])
			sub.Pause()
			close(paused)
			publish(t, c, topic, messages[5:]...)
			interlude(t, c, sub, topic)
			expectIDs(t, subscribe(t, c, topic, "g", nil, mq.WithOrdering()), ids[1:]...)
		})
	}
}

func TestOrderHoldsWhenAGroupIsEnsuredUnderLoad(t *testing.T) {
	c, topic := open(t, sharedURL(t)), uniqueName()
	publish(t, c, topic, mq.Message{ID: "0", Key: "k"})
	ensured := make(chan error, 1)
	go func() { ensured <- c.EnsureGroup(t.Context(), topic, "g") }()
	ids := []string{"0"}
	for after := 0; after < 5; after += len(ensured) {
		ids = append(ids, strconv.Itoa(len(ids)))
		publish(t, c, topic, mq.Message{ID: ids[len(ids)-1], Key: "k"})
	}
	must(t, <-ensured)

	later := subscribe(t, c, topic, "later", nil)
	expectIDs(t, subscribe(t, c, topic, "g", nil, mq.WithOrdering()), ids...)
	publish(t, c, topic, mq.Message{ID: "new"})
	expectIDs(t, later, "new")
}
