package recipes_test

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/mq/mq"
)

type protoCodec[T proto.Message] struct{}

func (protoCodec[T]) ContentType() string { return "application/protobuf" }

func (protoCodec[T]) Encode(value T) ([]byte, error) { return proto.Marshal(value) }

func (protoCodec[T]) Decode(body []byte) (value T, err error) {
	value = value.ProtoReflect().Type().New().Interface().(T)
	return value, proto.Unmarshal(body, value)
}

var names = mq.Topic[*wrapperspb.StringValue]{Name: "names", Codec: protoCodec[*wrapperspb.StringValue]{}}

func Example_protobuf() {
	client, got := open(), make(chan string)
	must(names.Subscribe(ctx, client, "greeter", func(_ context.Context, name *wrapperspb.StringValue, d *mq.Delivery) error {
		got <- name.GetValue() + " as " + d.Headers["content-type"]
		return nil
	}))
	must(names.Publish(ctx, client, wrapperspb.String("Ada")))
	fmt.Println(<-got)
	check(client.Close())
	// Output: Ada as application/protobuf
}
