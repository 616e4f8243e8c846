package rabbit_test

import (
	"bytes"
	"errors"
	"log/slog"
	"strconv"
	"sync"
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

func TestClassicQueues(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url, mq.WithParam("queue_type", "classic"))
	attempts := subscribe(t, c, topic, "g", failOnce)
	dialStock(t, url).declare(topic+":g", amqp.Table{"x-queue-type": "classic", "x-overflow": "reject-publish"}) // refused if it differs

	publish(t, open(t, url), topic, mq.Message{ID: "from a quorum client", Delay: 100 * time.Millisecond})
	expectIDs(t, attempts, "from a quorum client", "from a quorum client")
}

func TestBacklogEntersAFullQueueOnlyOnce(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c, operator := open(t, url), dialStock(t, url)
	operator.declare(topic+":g", amqp.Table{"x-queue-type": "classic", "x-max-length": 10, "x-overflow": "reject-publish"})
	backlog, _ := numbered(30)
	publish(t, c, topic, backlog...)
	must(t, c.EnsureGroup(t.Context(), topic, "g"))
	attempts, seen := subscribe(t, c, topic, "g", nil), map[string]bool{}
	for range backlog {
		seen[next(t, attempts).ID] = true
	}
	if len(seen) != len(backlog) {
		t.Errorf("%d deliveries were of %d messages", len(backlog), len(seen))
	}
}

func TestQueueThatDeletesItselfIsNotTakenForAGroup(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	_, err := dialStock(t, url).QueueDeclare(topic+":g", true, true, false, false, nil)
	must(t, err)
	expectError(t, open(t, url).EnsureGroup(t.Context(), topic, "g"), mq.ErrInvalid, "auto_delete")
}

// Replicas start together, and so declare the same new queues at the same moment.
func TestReplicasThatStartTogetherSeeNoFault(t *testing.T) {
	url := sharedURL(t)
	var warnings bytes.Buffer
	logger := slog.New(slog.NewTextHandler(&warnings, &slog.HandlerOptions{Level: slog.LevelWarn}))
	replicas := make([]*mq.Client, 6)
	for i := range replicas {
		replicas[i] = open(t, url, mq.WithLogger(logger))
	}
	for range 20 {
		topic := uniqueName()
		var starting sync.WaitGroup
		for _, c := range replicas {
			starting.Go(func() {
				_, early := c.Publish(t.Context(), topic, mq.Message{})
				_, joined := c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(nop))
				_, late := c.Publish(t.Context(), topic, mq.Message{})
				if err := errors.Join(early, joined, late); err != nil {
					t.Error(err)
				}
			})
		}
		starting.Wait()
	}
	for _, c := range replicas {
		must(t, c.Close())
	}
	if warnings.Len() > 0 {
		t.Error(warnings.String())
	}
}
