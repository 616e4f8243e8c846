package rabbit_test

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"log/slog"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// waitLimit is how long anything may take on a loaded machine.
const waitLimit = time.Minute

var errDeclined = errors.New("card declined")

// TestMain lets more tests run at once than there are cores, as they mostly wait.
func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "10") // the command line comes later, and wins
	m.Run()
}

// sharedURL does not name the management plugin.
func sharedURL(t *testing.T) string {
	t.Helper()
	t.Parallel()
	url, _, _ := strings.Cut(testbroker.URL(t, testbroker.Rabbit), "?")
	return url
}

func uniqueName() string { return "rabbit." + strings.ToLower(rand.Text()[:10]) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectError(t *testing.T, err, want error, mentions string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), mentions) {
		t.Fatalf("got %v, want %q about %q", err, want, mentions)
	}
}

func until(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitLimit); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func next[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(waitLimit):
		t.Fatal("nothing arrived")
	}
	return value
}

func open(t *testing.T, url string, opts ...mq.Option) *mq.Client {
	t.Helper()
	logger := slog.New(slog.NewTextHandler(t.Output(), nil))
	c, err := mq.Open(t.Context(), url, append([]mq.Option{mq.WithLogger(logger)}, opts...)...)
	must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func publish(t *testing.T, c *mq.Client, topic string, messages ...mq.Message) {
	t.Helper()
	_, err := c.PublishBatch(t.Context(), topic, messages)
	must(t, err)
}

// subscribe returns every attempt. Each succeeds, unless answer says otherwise.
func subscribe(t *testing.T, c *mq.Client, topic, group string, answer func(*mq.Delivery) error, opts ...mq.SubscribeOption) <-chan *mq.Delivery {
	t.Helper()
	attempts := make(chan *mq.Delivery, 10_000)
	_, err := c.Subscribe(t.Context(), topic, group, mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		attempts <- d
		if answer == nil {
			return nil
		}
		return answer(d)
	}), opts...)
	must(t, err)
	return attempts
}

// failOnce sends each message through the ladder.
func failOnce(d *mq.Delivery) error {
	if d.Attempts == 1 {
		return mq.RetryAfter(200*time.Millisecond, errDeclined)
	}
	return nil
}

func expectIDs(t *testing.T, attempts <-chan *mq.Delivery, ids ...string) {
	t.Helper()
	for _, id := range ids {
		if d := next(t, attempts); d.ID != id {
			t.Fatalf("got message %q, want %q", d.ID, id)
		}
	}
}

// stock is amqp091-go on its own, as an operator or another application.
type stock struct {
	*amqp.Channel
	t          *testing.T
	connection *amqp.Connection
}

func dialStock(t *testing.T, url string) *stock {
	t.Helper()
	connection, err := amqp.Dial(url)
	must(t, err)
	t.Cleanup(func() { _ = connection.Close() })
	ch, err := connection.Channel()
	must(t, err)
	must(t, ch.Confirm(false))
	return &stock{ch, t, connection}
}

func (s *stock) send(exchange string, m amqp.Publishing) {
	s.t.Helper()
	s.sendKeyed(exchange, "", m)
}

func (s *stock) sendKeyed(exchange, key string, m amqp.Publishing) {
	s.t.Helper()
	confirm, err := s.PublishWithDeferredConfirm(exchange, key, false, false, m)
	must(s.t, err)
	if !confirm.Wait() {
		s.t.Fatal("the broker refused a message")
	}
}

func (s *stock) take(queue string) amqp.Delivery {
	s.t.Helper()
	return s.get(queue, true)
}

func (s *stock) get(queue string, remove bool) (d amqp.Delivery) {
	s.t.Helper()
	until(s.t, queue+" has a message", func() (ok bool) {
		var err error
		d, ok, err = s.Get(queue, remove)
		must(s.t, err)
		return ok
	})
	return d
}

func (s *stock) declare(queue string, args amqp.Table) {
	s.t.Helper()
	_, err := s.QueueDeclare(queue, true, false, false, false, args)
	must(s.t, err)
}

func (s *stock) delete(queues ...string) {
	s.t.Helper()
	for _, queue := range queues {
		_, err := s.QueueDelete(queue, false, false, false)
		must(s.t, err)
	}
}

// ready is -1 for a queue that does not exist.
func (s *stock) ready(queue string) int {
	s.t.Helper()
	ch, err := s.connection.Channel()
	must(s.t, err)
	defer func() { _ = ch.Close() }()
	state, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
	if err != nil {
		return -1
	}
	return state.Messages
}

func nop(context.Context, *mq.Delivery) error { return nil }
