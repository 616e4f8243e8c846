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

func numbered(count int) (messages []mq.Message, ids []string) {
	for i := range count {
		messages, ids = append(messages, mq.Message{ID: strconv.Itoa(i), Key: "k"}), append(ids, strconv.Itoa(i))
	}
	return messages, ids
}

func TestDeletedQueuesAreDeclaredAgain(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	publisher, operator := open(t, url), dialStock(t, url)
	publish(t, publisher, topic, mq.Message{ID: "deleted"})
	operator.delete("mq/backlog/" + topic)
	publish(t, publisher, topic, mq.Message{ID: "returned"})

	attempts := subscribe(t, open(t, url), topic, "g", nil)
	expectIDs(t, attempts, "returned")
	operator.delete(topic + ":g")
	publish(t, publisher, topic, mq.Message{ID: "afterwards"})
	expectIDs(t, attempts, "afterwards")
}

func TestDeletedExchangeIsDeclaredAndBoundAgain(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url)
	shared := subscribe(t, c, topic, "shared", nil)
	ordered := subscribe(t, c, topic, "ordered", nil, mq.WithOrdering())
	publish(t, c, topic, mq.Message{ID: "before"})
	expectIDs(t, shared, "before")
	expectIDs(t, ordered, "before")

	must(t, dialStock(t, url).ExchangeDelete(topic, false, false))
	publish(t, c, topic, mq.Message{ID: "meanwhile"})
	got := map[string]int{}
	until(t, "both groups are bound again, and one has what came meanwhile", func() bool {
		publish(t, c, topic, mq.Message{ID: "after"})
		for _, attempts := range []<-chan *mq.Delivery{shared, ordered} {
			for len(attempts) > 0 {
				d := <-attempts
				got[d.Group+" "+d.ID]++
			}
		}
		return got["shared after"] > 0 && got["ordered after"] > 0 && got["shared meanwhile"]+got["ordered meanwhile"] > 0
	})
}

func TestAnothersExchangeIsNotTakenForATopic(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	must(t, dialStock(t, url).ExchangeDeclare(topic, amqp.ExchangeTopic, true, false, false, false, nil))
	_, err := open(t, url).Publish(t.Context(), topic, mq.Message{})
	expectError(t, err, mq.ErrInvalid, "URL key exchange")
}

func TestBacklogGoesWholeToTheFirstGroup(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url)
	backlog, _ := numbered(2000)
	publish(t, c, topic, backlog...)
	first, second := subscribe(t, c, topic, "first", nil), subscribe(t, open(t, url), topic, "second", nil)
	seen := map[string]bool{}
	for range backlog {
		seen[next(t, first).ID] = true
	}
	publish(t, c, topic, mq.Message{ID: "new"})
	expectIDs(t, first, "new")
	expectIDs(t, second, "new")
	if len(seen) != len(backlog) {
		t.Errorf("the first group got %d of %d messages", len(seen), len(backlog))
	}
}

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

func TestClassicQueues(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url, mq.WithParam("queue_type", "classic"))
	attempts := subscribe(t, c, topic, "g", failOnce)
	dialStock(t, url).declare(topic+":g", amqp.Table{"x-queue-type": "classic", "x-overflow": "reject-publish"}) // refused if it differs

	publish(t, open(t, url), topic, mq.Message{ID: "from a quorum client", Delay: 100 * time.Millisecond})
	expectIDs(t, attempts, "from a quorum client", "from a quorum client")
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
