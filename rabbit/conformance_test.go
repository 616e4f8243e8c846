package rabbit_test

import (
	"context"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqtest"
	"github.com/mq/mq/rabbit"
)

func TestConformance(t *testing.T) {
	url := testbroker.URL(t, testbroker.Rabbit)
	mqtest.Run(t, mqtest.Broker{
		Driver:             rabbit.Driver,
		URL:                url,
		MessageTimeout:     4 * time.Second,
		CountsRedeliveries: true,
		Alongside:          map[string]func(*testing.T){"ConsumerTimeout": busyMemberBeatsTheConsumerTimeout},
		PublishPlain: func(ctx context.Context, topic string, body []byte) error {
			connection, err := amqp.Dial(url)
			if err != nil {
				return err
			}
			defer func() { _ = connection.Close() }()
			ch, err := connection.Channel()
			if err != nil {
				return err
			}
			return ch.PublishWithContext(ctx, topic, "", false, false, amqp.Publishing{Body: body})
		},
		StartServer: func(t *testing.T) (string, mqtest.Server) {
			node := testbroker.StartRabbit(t, testbroker.RabbitOptions{})
			return node.URL, node
		},
		Limits: mqtest.Limits{NewGroupsFragileFor: 3 * time.Second},
	})
}
