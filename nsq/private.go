package nsq

import (
	"context"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/nsq/internal/wire"
)

// clockDoubt is how far behind ours a node's clock is taken to be when it cannot be read.
const clockDoubt = time.Second

// stampAt returns a timestamp of n's that is no later than a past moment of ours.
//
// A topic hands its whole backlog to its first channel, even an ephemeral one, so
// a private receiver must tell old messages from new. Going by our own clock
// would drop new ones if nsqd's were behind.
func (n *node) stampAt(ctx context.Context, moment time.Time) (int64, error) {
	q := queue{ephemeralName("clock"), "clock" + ephemeral}
	socket, err := n.subscribe(ctx, n.settings.login(), q)
	if err != nil && !isRefusal(err) {
		return 0, err
	}
	if err == nil {
		defer socket.Close()
		if stamp, ok := echo(ctx, socket, q.topic); ok {
			return stamp - int64(time.Since(moment)), nil
		}
	}
	return moment.Add(-clockDoubt).UnixNano(), nil
}

// echo publishes a message to itself, and returns the time that nsqd gave it. It
// fails without the right to, or if nsqd has no memory queue and drops it.
func echo(ctx context.Context, socket *wire.Conn, topic string) (stamp int64, ok bool) {
	ctx, cancel := context.WithTimeout(ctx, stragglerWait)
	defer cancel()
	request := wire.Append(wire.Append(nil, gonsq.Ready(1)), gonsq.Publish(topic, []byte("?")))
	for ; ; request = nil {
		frame, err := socket.Call(ctx, request)
		if err != nil {
			return 0, false
		}
		if frame.Type == gonsq.FrameTypeMessage {
			message, err := gonsq.DecodeMessage(frame.Data)
			if err != nil {
				return 0, false
			}
			return message.Timestamp, true
		}
	}
}
