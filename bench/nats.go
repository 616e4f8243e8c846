package main

import (
	"slices"
	"time"

	"github.com/mq/mq/bench/internal/contender"
	"github.com/mq/mq/bench/internal/report"
	"github.com/mq/mq/bench/internal/work"
)

func natsRows() []row {
	natsGo, mill := peer(contender.NATSGo), peer(contender.WatermillNATS)
	pooled := entrant{natsGo.name, natsGo.kind, func(s *work.Spec) { s.Pooled = true }}
	b := &broker{
		name: "nats", title: "NATS", server: natsServer, backlog: 60_000,
		plain: natsGo, tuned: natsGo, pooled: pooled, publishers: []entrant{natsGo}, consumers: []entrant{natsGo},
	}
	briefMill := entrant{mill.name, mill.kind, shorter(3)}
	return slices.Concat(
		headline(
			b.publish().against(mill, natsGo).wanting(times(3, mill), times(0.85, natsGo)),
			b.consume().against(briefMill, natsGo).wanting(times(3, mill), times(0.85, natsGo)),
			b.single()),
		b.onDefaults(),
		b.wide(),
		[]row{
			b.batch().against(natsGo).wanting(times(0.95)),
			b.retried().against(natsGo),
			b.ordered(),
			b.busyKey(),
			b.transactions(),
			b.delayed("delayed", "delayed by 3 s", 3*time.Second, 10_000).slow().wanting(report.NeverEarly),
			b.lateness(time.Second, 250),
		})
}
