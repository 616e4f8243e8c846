package nsq

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"
	"time"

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
	source    *source // nil while there is nothing to subscribe to
	tried     bool
	forbidden bool // the account may not read this queue, and can do without

	// These are for a private receiver.
	cutoff, joinedAt int64    // on the node's clock; see [subscriber.findCutoff]
	server           *url.URL // the node's HTTP server, if it was asked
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
	var saver *saver
	if w.private() {
		var err error
		if saver, err = w.preparePrivate(ctx); err != nil {
			return err
		}
	}
	login := w.conn.login()
	login.MsgTimeout, login.OutputBuffer = w.conn.terms.lease, w.conn.outputBuffer
	socket, err := w.node.subscribe(ctx, login, w.queue)
	if isDenied(err) && w.isOptional() {
		w.forbidden = true
		w.denied.Store(true)
		w.conn.Logger.Info("mq: going on without a topic that this account may not read", "error", err)
		return nil
	}
	if err != nil {
		return err
	}
	if w.private() {
		w.node.noteCutOff(w.intake.Address, false)
	}
	w.source = newSource(w.receiver, w.endpoint, socket, w.cutoff)
	w.source.saver = saver
	w.add(w.source)
	return nil
}

func (w *subscriber) isOptional() bool {
	return w.queue.topic == backlogTopic(w.intake.Topic) || isEphemeral(w.queue.topic)
}

func (w *subscriber) Serve(ctx context.Context, quit <-chan struct{}) (err error) {
	s := w.source
	if w.forbidden {
		<-quit
	}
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
	if s.saver != nil {
		running.Go(func() { s.saveBacklog(ctx) })
	}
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
	s, timeout := w.source, w.conn.WriteTimeout
	defer func() { _ = s.close(errClosed) }()
	stuck := time.AfterFunc(timeout, func() { _ = s.close(context.DeadlineExceeded) })
	defer stuck.Stop()
	if s.saver == nil {
		return s.leave(ctx)
	}
	err := s.drain(ctx, func() { stuck.Reset(timeout) })
	if err == nil {
		err = s.leave(ctx)
	}
	if err == nil {
		w.deletePrivateChannel(ctx)
	}
	return err
}

// isFatal reports whether a subscriber's failure is a mistake, which waiting will not mend.
func isFatal(err error) bool {
	return isRefusal(err) && !driver.Retryable(err) || errors.Is(err, driver.ErrUnsupported)
}

func (e endpoint) String() string {
	return fmt.Sprintf("%v, topic %s, channel %s", e.node, e.queue.topic, e.queue.channel)
}
