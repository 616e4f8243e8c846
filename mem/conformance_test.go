package mem_test

import (
	"context"
	"errors"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mem"
	"github.com/mq/mq/mqtest"
)

func TestConformance(t *testing.T) {
	name := mq.NewID()
	mqtest.Run(t, mqtest.Broker{
		Driver:             mem.Driver,
		URL:                "mem://" + name,
		InProcess:          true,
		CountsRedeliveries: true,
		// The nearest thing to another client is a message with nothing but an ID and a body.
		PublishPlain: func(ctx context.Context, topic string, body []byte) error {
			conn, err := mem.Driver.Open(ctx, driver.Config{Hosts: []string{name}})
			if err != nil {
				return err
			}
			plain := &driver.Outgoing{To: driver.Address{Topic: topic}, Message: driver.Message{ID: mq.NewID(), Body: body}}
			conn.Publish(ctx, []*driver.Outgoing{plain})
			return errors.Join(plain.Err, conn.Close())
		},
	})
}
