package kafka

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	// A batch's results are reported together, unless some take longer than reportAfter.
	reportAfter = 20 * time.Millisecond
	// A partition that is silent for slowAfter gets no message that can go elsewhere, for avoidFor.
	slowAfter, avoidFor = time.Second, 3 * time.Second
)

// sending is the records of one call, from their encoding to their results.
type sending struct {
	conn    *conn
	records []*pendingRecord
	cancel  context.CancelFunc
	done    chan struct{}

	mu      sync.Mutex
	left    int // without a result, and one more until all have been handed over
	eager   bool
	unknown *topic // one that a broker did not know
}

// pendingRecord is pooled with its promise, so that a message costs no allocation.
type pendingRecord struct {
	encoder
	promise func(*kgo.Record, error)

	sending   *sending
	out       *driver.Outgoing
	route     *route
	partition int
	answered  bool
}

var spareRecords = sync.Pool{New: func() any {
	p := new(pendingRecord)
	p.promise = p.answer
	return p
}}

func (c *conn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	var opening sync.WaitGroup
	defer opening.Wait()
	s, unrouted := c.send(ctx, batch, nil)
	for to, waiting := range unrouted {
		opening.Go(func() {
			r, err := c.openRoute(ctx, to)
			if err == nil {
				s, _ := c.send(ctx, waiting, r)
				s.await(true)
				return
			}
			for _, out := range waiting {
				out.Err = err
				out.Complete()
			}
		})
	}
	s.await(len(unrouted) > 0)
}

// send hands the client each message that has a route, which is only unless that is nil.
// It returns the others by their route's key.
func (c *conn) send(ctx context.Context, batch []*driver.Outgoing, only *route) (s *sending, unrouted map[driver.Address][]*driver.Outgoing) {
	s = &sending{conn: c, records: make([]*pendingRecord, 0, len(batch)), done: make(chan struct{})}
	ctx, s.cancel = context.WithCancel(ctx)
	now, r := time.Now(), only
	var to, key driver.Address

	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, out := range batch {
		if only == nil && out.To != to {
			to, key = out.To, c.routeKey(out.To)
			if r = c.routes[key]; r != nil {
				c.checkRoute(key, r, now)
			}
		}
		if r == nil {
			if unrouted == nil {
				unrouted = map[driver.Address][]*driver.Outgoing{}
			}
			unrouted[key] = append(unrouted[key], out)
			continue
		}
		p := spareRecords.Get().(*pendingRecord)
		p.sending, p.out, p.route, p.answered = s, out, r, false
		p.prepare(now)
		s.records = append(s.records, p)
	}

	// Encoding first lets the client find them all in one batch.
	s.left = len(s.records) + 1
	for _, p := range s.records {
		if p.route.health[p.partition].abandoning > 0 {
			p.answer(nil, fmt.Errorf("%w: partition %d of %s does not answer", driver.ErrUnavailable, p.partition, p.route.name))
		} else {
			c.producer.Produce(ctx, &p.Record, p.promise)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.countLocked()
	return s, unrouted
}

func (p *pendingRecord) prepare(now time.Time) {
	out, r, label := p.out, p.route, ""
	if r.noGroups {
		label = out.To.Group
	}
	if p.encode(&out.Message, label); out.Salvage && out.Size() > r.limit-recordOverhead {
		p.Headers = p.Headers[:0]
	}
	p.partition = r.pick(out, &p.Record, now)
	p.Topic, p.Partition, p.Timestamp = r.name, int32(p.partition), now
}

func (p *pendingRecord) answer(_ *kgo.Record, err error) {
	s := p.sending
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		if isAny(err, kerr.UnknownTopicOrPartition, kerr.UnknownTopicID) {
			s.unknown = p.route.topic
		}
		p.out.Err = publishError(err, p.route)
	}
	if p.answered = true; s.eager {
		p.out.Complete()
	}
	s.countLocked()
}

// publishError is in doubt wherever the client may have written the record, and tried again.
func publishError(err error, r *route) error {
	doing := "publish to " + r.name
	switch {
	case isAny(err, kerr.MessageTooLarge, kerr.RecordListTooLarge):
		doing += fmt.Sprintf(", which takes %d bytes", r.limit)
	case isAny(err, context.Canceled, kgo.ErrClientClosed):
		return fmt.Errorf("%w: %s: the broker has not confirmed it", driver.ErrUnconfirmed, doing)
	}
	return driverkit.Classify(err, kindOf(err, driver.ErrUnconfirmed), doing)
}

func (s *sending) countLocked() {
	if s.left--; s.left == 0 {
		close(s.done)
	}
}

// await returns when every record has its result. With eager, it reports each as it comes.
func (s *sending) await(eager bool) {
	defer s.cancel()
	if eager || !s.endsWithin(reportAfter) {
		s.awaitSlow()
	}
	s.mu.Lock() // the last promise has returned
	defer s.mu.Unlock()
	for _, p := range s.records {
		p.sending, p.out, p.route, p.Value, p.Context = nil, nil, nil, nil, nil
		spareRecords.Put(p)
	}
	if s.unknown != nil {
		s.conn.forgetRoutes(s.unknown)
	}
}

func (s *sending) endsWithin(d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-s.done:
		return true
	case <-timer.C:
		return false
	}
}

func (s *sending) awaitSlow() {
	s.mu.Lock()
	for _, p := range s.records {
		if p.answered {
			p.out.Complete()
		}
	}
	s.eager = true
	left, progressed := s.left, time.Now()
	s.mu.Unlock()

	for timeout := s.conn.cfg.WriteTimeout; !s.endsWithin(min(slowAfter, timeout)); {
		silent := s.silentPartitions()
		for _, health := range silent {
			health.avoidUntil.Store(time.Now().Add(avoidFor).Unix())
		}
		if len(silent) < left {
			left, progressed = len(silent), time.Now()
		} else if time.Since(progressed) >= timeout {
			s.countAbandoning(silent, 1)
			s.cancel()
			<-s.done
			s.countAbandoning(silent, -1)
		}
	}
}

// silentPartitions has an element for each record without a result.
func (s *sending) silentPartitions() (silent []*partitionHealth) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.records {
		if !p.answered {
			silent = append(silent, &p.route.health[p.partition])
		}
	}
	return silent
}

func (s *sending) countAbandoning(partitions []*partitionHealth, step int) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	for _, health := range partitions {
		health.abandoning += step
	}
}
