package rabbit

import (
	"errors"
	"fmt"
	"sync"

	"github.com/mq/mq/rabbit/internal/wire"
)

// confirmChannel is a publishing channel. It is given up after a nack: on 3.10, a channel
// that first met a queue while that had no leader refuses its messages for ever.
// So it is after a stall, or its other messages would soon be held up too.
type confirmChannel struct {
	*wire.Publisher
	users sync.WaitGroup
}

// publish sends messages on the confirmChannel that all batches share.
func (o *publisher) publish(messages []wire.Publication, stalled func()) {
	o.mu.Lock()
	l, err := o.enter(o.main)
	o.main = l
	o.mu.Unlock()
	l.publish(messages, stalled, err)
}

// publishApart sends messages on a confirmChannel of their own, whose closing harms no others.
func (o *publisher) publishApart(messages []wire.Publication) {
	var l *confirmChannel
	o.mu.Lock()
	if last := len(o.spare) - 1; last >= 0 {
		l, o.spare = o.spare[last], o.spare[:last]
	}
	o.mu.Unlock()
	l, err := o.enter(l)
	if l.publish(messages, func() {}, err); err == nil {
		o.mu.Lock()
		o.spare = append(o.spare, l)
		o.mu.Unlock()
	}
}

// enter returns l, or its replacement, for one call of publish.
func (o *publisher) enter(l *confirmChannel) (*confirmChannel, error) {
	if old := l; old != nil && (old.Err() != nil || old.Troubled()) {
		o.client.tasks.Go(func() {
			old.users.Wait()
			old.Close()
		})
		l = nil
	}
	if l == nil {
		p, err := o.NewPublisher(o.client.tasks.Context())
		if errors.Is(err, wire.ErrTimeout) && o.Alarm() == nil {
			_ = o.Close()
		}
		if err != nil {
			return nil, err
		}
		l = &confirmChannel{Publisher: p}
	}
	l.users.Add(1)
	return l, nil
}

// publish takes the error of enter, with which there is no confirmChannel.
func (l *confirmChannel) publish(messages []wire.Publication, stalled func(), err error) {
	if err == nil {
		defer l.users.Done()
		l.Publish(messages, stalled)
		return
	}
	for i := range messages {
		messages[i].Err = fmt.Errorf("%w: %w", wire.ErrNotSent, err)
	}
}
