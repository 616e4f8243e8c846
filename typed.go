package mq

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
)

// Codec turns values into message bodies and back. It is called concurrently.
type Codec[T any] interface {
	Encode(value T) ([]byte, error)
	Decode(body []byte) (T, error)
}

// CodecOf makes a [Codec] of a package's Marshal and Unmarshal, such as those of
// encoding/xml.
func CodecOf[T any](marshal func(any) ([]byte, error), unmarshal func([]byte, any) error) Codec[T] {
	return funcCodec[T]{marshal, unmarshal}
}

type funcCodec[T any] struct {
	marshal   func(any) ([]byte, error)
	unmarshal func([]byte, any) error
}

// Encode passes a pointer, or marshalling methods on *T would be passed over.
func (c funcCodec[T]) Encode(value T) ([]byte, error) { return c.marshal(&value) }

func (c funcCodec[T]) Decode(body []byte) (value T, err error) {
	err = c.unmarshal(body, &value)
	return value, err
}

// unmarshalJSON allows the byte order mark that some editors and .NET write.
func unmarshalJSON(body []byte, into any) error {
	return json.Unmarshal(bytes.TrimPrefix(body, []byte("\uFEFF")), into)
}

// Topic is a topic whose messages hold a T. Declare it once, where publishers and
// handlers can both see it:
//
//	var Orders = mq.Topic[Order]{Name: "orders"}
type Topic[T any] struct {
	Name string
	// Codec is JSON when nil.
	Codec Codec[T]
}

func (t Topic[T]) codec() Codec[T] {
	if t.Codec == nil {
		return CodecOf[T](json.Marshal, unmarshalJSON)
	}
	return t.Codec
}

// Publish encodes value and publishes it.
func (t Topic[T]) Publish(ctx context.Context, p Producer, value T) (id string, err error) {
	msg, err := t.Encode(value)
	if err != nil {
		return "", err
	}
	return p.Publish(ctx, t.Name, msg)
}

// Subscribe joins a group with the [Topic.Handler] of handle.
func (t Topic[T]) Subscribe(ctx context.Context, c Consumer, group string, handle func(ctx context.Context, value T, d *Delivery) error, opts ...SubscribeOption) (Subscription, error) {
	return c.Subscribe(ctx, t.Name, group, t.Handler(handle), opts...)
}

// Handler decodes each message for handle. One that cannot be decoded is
// dead-lettered with the reason, and handle does not see it.
func (t Topic[T]) Handler(handle func(ctx context.Context, value T, d *Delivery) error) Handler {
	if handle == nil {
		return nil // for Subscribe to refuse
	}
	return HandlerFunc(func(ctx context.Context, d *Delivery) error {
		value, err := t.Decode(d.Message)
		if err != nil {
			return err
		}
		return handle(ctx, value, d)
	})
}

// Encode returns a message that holds value, to be given a key or a delay, or to
// be sent in any other way. Its error matches [ErrInvalid].
func (t Topic[T]) Encode(value T) (Message, error) {
	body, err := t.codec().Encode(value)
	if err != nil {
		return Message{}, fmt.Errorf("%w: encode %v: %w", ErrInvalid, reflect.TypeFor[T](), err)
	}
	return Message{Body: body}, nil
}

// Decode returns the value in msg. Its error is [Permanent], so a handler that
// returns it dead-letters the message.
func (t Topic[T]) Decode(msg Message) (T, error) {
	value, err := t.codec().Decode(msg.Body)
	if err != nil {
		var none T
		return none, Permanent(fmt.Errorf("decode %v: %w", reflect.TypeFor[T](), err))
	}
	return value, nil
}
