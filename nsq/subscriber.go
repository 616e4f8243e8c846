package nsq

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"

	"github.com/mq/mq/driver"
)

// endpoint is one queue on one node.
type endpoint struct {
	node  *node
	queue queue
}

// subscriber is the worker that keeps a receiver subscribed to an endpoint.
type subscriber struct {
	*receiver
	endpoint
	source *source // nil while there is nothing to subscribe to
	tried  bool

	// These are for a private receiver.
	cutoff    int64
	groupless *url.URL // the node's HTTP server, if the topic has no group there
}

func (w *subscriber) Connect(ctx context.Context) error {
	if w.source != nil { // it may have ended because its topic was deleted
		w.conn.refresh(ctx)
	}
	away := w.tried && w.conn.isRetired(w.node, w.queue.topic) || !w.tried && w.conn.isDeleted(ctx, w.node, w.queue.topic)
	if w.source, w.tried = nil, true; away {
		return nil
	}
	if w.queue == w.queues[0] { // once for each node is enough
		if err := w.node.refuseBalancer(ctx); err != nil {
			return err
		}
	}
	if w.private() {
		if err := w.preparePrivate(ctx); err != nil {
			return err
		}
	}
	login := w.conn.login()
	login.MsgTimeout, login.OutputBuffer = w.conn.terms.lease, w.conn.outputBuffer
	socket, err := w.node.subscribe(ctx, login, w.queue)
	if err != nil {
		return err
	}
	if w.private() {
		w.node.noteCutOff(w.intake.Address, false)
	}
	w.source = newSource(w.receiver, w.endpoint, socket, w.cutoff)
	w.add(w.source)
	return nil
}

func (w *subscriber) Serve(ctx context.Context, quit <-chan struct{}) (err error) {
	s := w.source
	if s == nil {
		w.awaitReturn(quit)
		return nil
	}
	defer context.AfterFunc(ctx, func() { _ = s.close(errClosed) })()
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		_ = s.close((&reader{source: s}).run())
		close(s.ended)
	})
	w.rebalance()

	select {
	case <-s.ended:
		err = s.close(nil)
	case <-quit:
		err = w.leave(ctx)
	}
	if w.remove(s, err) && w.private() {
		w.node.noteCutOff(w.intake.Address, true)
	}
	if w.conn.tasks.Context().Err() != nil {
		return nil
	}
	return err
}

func (w *subscriber) leave(ctx context.Context) error {
	defer func() { _ = w.source.close(errClosed) }()
	ctx, cancel := context.WithTimeout(ctx, w.conn.WriteTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = w.source.close(ctx.Err()) })()
	if err := w.source.leave(ctx); err != nil {
		return err
	}
	w.deletePrivateChannel(ctx)
	return nil
}

// isFatal reports whether a subscriber's failure is a mistake, which waiting will not mend.
func isFatal(err error) bool {
	return isRefusal(err) && !driver.Retryable(err) || errors.Is(err, driver.ErrUnsupported)
}

func (e endpoint) String() string {
	return fmt.Sprintf("%v, topic %s, channel %s", e.node, e.queue.topic, e.queue.channel)
}
