package main

import (
	"time"

	"github.com/mq/mq/bench/internal/contender"
	"github.com/mq/mq/bench/internal/report"
	"github.com/mq/mq/bench/internal/work"
)

// row is one piece of work, and who competes at it.
type row struct {
	report.Row
	broker  *broker
	server  server
	route   route
	latency time.Duration // of the far route, if not the usual
	spec    work.Spec
	subject entrant
	rivals  []entrant
	long    bool // a run takes many seconds
}

// entrant is a contender, perhaps with a change to the row's work.
type entrant struct {
	name string
	kind contender.Kind
	vary change
}

type change func(*work.Spec)

func peer(kind contender.Kind) entrant { return entrant{name: string(kind), kind: kind} }

// baseline is mq at other work, for targets that are a fraction of our own speed.
func baseline(name string, vary change) entrant {
	return entrant{name: "mq, " + name, kind: contender.MQ, vary: vary}
}

func (e entrant) isPeer() bool { return e.kind != contender.MQ && e.kind.Loader() != contender.MQ }

var ours = peer(contender.MQ)

// broker is what the rows that all brokers share need to know of one.
type broker struct {
	name, title         string
	server              server
	isRocket, isRocket4 bool
	warmUp              time.Duration
	backlog             int // what the peer consumes in about a second

	plain, tuned          entrant   // the broker's own client, as it is usually used and at its best
	pooled                entrant   // that client at its best with a pool of handlers
	publishers, consumers []entrant // the rivals at publishing and consuming
}

func (b *broker) newRow(name, title string, shape work.Shape) row {
	return row{
		Row:    report.Row{Name: b.name + "/" + name, Title: b.title + ", " + title, Metric: report.Rate},
		broker: b, server: b.server, subject: ours,
		spec: work.Spec{Shape: shape, Size: 256, Config: contender.Config{Publishers: 64, Handlers: 16, InFlight: 256}},
	}
}

func (b *broker) publishing(name, title string) row {
	r := b.newRow(name, title, work.Publish).against(b.publishers...)
	r.spec.Duration = 800 * time.Millisecond
	return r
}

func (b *broker) consuming(name, title string) row {
	return b.newRow(name, title, work.Consume).against(b.consumers...).with(count(b.backlog))
}

func (b *broker) flowing(name, title string, messages int) row {
	return b.newRow(name, title, work.Flow).with(count(messages))
}

func (r row) with(changes ...change) row {
	for _, apply := range changes {
		apply(&r.spec)
	}
	return r
}

func (r row) against(rivals ...entrant) row {
	r.rivals = rivals
	return r
}

func (r row) wanting(targets ...report.Target) row {
	r.Targets = targets
	return r
}

// level wants mq to be no slower than any peer.
func (r row) level() row { return r.wanting(report.Times(1, report.Rate)) }

func (r row) by(m report.Metric) row {
	r.Metric = m
	return r
}

func (r row) on(s server) row {
	r.server = s
	return r
}

func (r row) through(way route) row {
	r.route = way
	return r
}

func (r row) away(latency time.Duration) row {
	r.latency = latency
	return r.through(far)
}

func (r row) using(kind contender.Kind) row {
	r.subject = peer(kind)
	return r
}

func (r row) slow() row {
	r.long = true
	return r
}

func count(n int) change      { return func(s *work.Spec) { s.Count = n } }
func goroutines(n int) change { return func(s *work.Spec) { s.Publishers = n } }
func size(bytes int) change   { return func(s *work.Spec) { s.Size = bytes } }
func topics(n int) change     { return func(s *work.Spec) { s.TopicCount = n } }
func keys(n int) change       { return func(s *work.Spec) { s.Keys = n } }
func window(n int) change     { return func(s *work.Spec) { s.Window = n } }
func batches(n int) change    { return func(s *work.Spec) { s.Publishers, s.Batch = 1, n } }

func delay(d time.Duration) change { return func(s *work.Spec) { s.Delay = d } }

// shorter divides the work.
func shorter(by int) change {
	return func(s *work.Spec) { s.Duration, s.Count = s.Duration/time.Duration(by), s.Count/by }
}
