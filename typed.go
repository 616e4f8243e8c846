package mq

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"time"
)

// Codec turns values into message bodies and back. It is called concurrently. One that
// also has a method ContentType() string sets the header "content-type".
type Codec[T any] interface {
	Encode(value T) ([]byte, error)
	Decode(body []byte) (T, error)
}

// CodecOf makes a [Codec] of a package's Marshal and Unmarshal, such as those of
// encoding/xml. They are given a *T, or the T itself if that is a pointer.
func CodecOf[T any](marshal func(any) ([]byte, error), unmarshal func([]byte, any) error) Codec[T] {
	return funcCodec[T]{marshal, unmarshal}
}

type funcCodec[T any] struct {
	marshal   func(any) ([]byte, error)
	unmarshal func([]byte, any) error
}

// Encode passes a pointer, or marshalling methods on *T would be passed over.
func (c funcCodec[T]) Encode(value T) ([]byte, error) {
	if reflect.TypeFor[T]().Kind() == reflect.Pointer {
		return c.marshal(value)
	}
	return c.marshal(&value)
}

func (c funcCodec[T]) Decode(body []byte) (value T, err error) {
	if t := reflect.TypeFor[T](); t.Kind() == reflect.Pointer {
		value, _ = reflect.TypeAssert[T](reflect.New(t.Elem()).Convert(t))
		return value, c.unmarshal(body, value)
	}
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
	// Key, if set, gives each message its key.
	Key func(T) string
}

func (t Topic[T]) codec() Codec[T] {
	if t.Codec == nil {
		return CodecOf[T](json.Marshal, unmarshalJSON)
	}
	return t.Codec
}

// Publish encodes value and publishes it.
func (t Topic[T]) Publish(ctx context.Context, p Producer, value T) (id string, err error) {
	return t.PublishAfter(ctx, p, 0, value)
}

// PublishAfter is [Topic.Publish] with a delay.
func (t Topic[T]) PublishAfter(ctx context.Context, p Producer, delay time.Duration, value T) (id string, err error) {
	msg, err := t.Encode(value)
	if err != nil {
		return "", err
	}
	msg.Delay = delay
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

// Encode returns a message that holds value, to be changed or to be sent in any
// other way. Its error matches [ErrInvalid].
func (t Topic[T]) Encode(value T) (Message, error) {
	body, err := t.codec().Encode(value)
	if err != nil {
		return Message{}, fmt.Errorf("%w: encode %v: %w", ErrInvalid, reflect.TypeFor[T](), err)
	}
	msg := Message{Body: body}
	if t.Key != nil {
		msg.Key = t.Key(value)
	}
	if typed, ok := t.Codec.(interface{ ContentType() string }); ok {
		msg.Headers = map[string]string{"content-type": typed.ContentType()}
	}
	return msg, nil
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
