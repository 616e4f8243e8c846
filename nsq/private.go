package nsq

import (
	"context"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/nsq/internal/wire"
)

// clockDoubt is how far behind ours a node's clock is taken to be when it cannot be read.
const clockDoubt = time.Second

// findCutoff returns the time on the node's clock from which messages are meant
// for a private receiver. A topic hands its whole backlog to its first channel,
// even an ephemeral one, so old messages must be told from new.
func (f *feed) findCutoff(ctx context.Context) (int64, error) {
	stamp, err := f.node.recentStamp(ctx)
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.started.IsZero() { // the node has joined late
		stamp -= int64(time.Since(f.started))
	}
	return stamp, err
}

// recentStamp returns a time that has just passed on n's clock. Going by our own
// would drop new messages if nsqd's were behind.
func (n *node) recentStamp(ctx context.Context) (int64, error) {
	q := queue{ephemeralName("clock"), "clock" + ephemeral}
	socket, err := n.subscribe(ctx, n.settings.login(), q)
	if err != nil && !isRefusal(err) {
		return 0, err
	}
	if err == nil {
		defer socket.Close()
		if stamp, ok := echo(ctx, socket, q.topic); ok {
			return stamp, nil
		}
	}
	return time.Now().Add(-clockDoubt).UnixNano(), nil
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
