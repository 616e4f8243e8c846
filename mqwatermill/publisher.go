// Package mqwatermill makes a Watermill publisher and subscriber of any mq client.
//
// A message's UUID is its ID, its payload the body and its metadata the headers, so
// either side may be a program that uses mq directly. The client stays the caller's:
// close it after the publishers and subscribers.
package mqwatermill

import (
	"fmt"
	"maps"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/mq/mq"
)

// The metadata that stands for [mq.Message.Key] and [mq.Message.Tag].
const (
	MetadataKey = "mq-key"
	MetadataTag = "mq-tag"
)

// Publisher is a [message.Publisher].
type Publisher struct {
	producer mq.Producer
	closed   atomic.Bool
}

// NewPublisher returns a publisher through producer, usually an [*mq.Client].
func NewPublisher(producer mq.Producer) *Publisher { return &Publisher{producer: producer} }

// Publish sends the messages in order, each under its own context and once the one
// before it is confirmed. It stops at the first that fails.
func (p *Publisher) Publish(topic string, messages ...*message.Message) error {
	if p.closed.Load() {
		return fmt.Errorf("mqwatermill: publish: %w", mq.ErrClosed)
	}
	for _, m := range messages {
		msg := mq.Message{ID: m.UUID, Key: m.Metadata[MetadataKey], Tag: m.Metadata[MetadataTag], Headers: maps.Clone(m.Metadata), Body: m.Payload}
		delete(msg.Headers, MetadataKey)
		delete(msg.Headers, MetadataTag)
		if _, err := p.producer.Publish(m.Context(), topic, msg); err != nil {
			return fmt.Errorf("mqwatermill: message %q: %w", m.UUID, err)
		}
	}
	return nil
}

// Close refuses further calls to Publish. Nothing is left to flush.
func (p *Publisher) Close() error {
	p.closed.Store(true)
	return nil
}
