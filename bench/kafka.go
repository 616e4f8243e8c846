package main

import (
	"slices"
	"time"

	"github.com/mq/mq/bench/internal/contender"
	"github.com/mq/mq/bench/internal/report"
	"github.com/mq/mq/bench/internal/work"
)

func kafkaRows() []row {
	franz, mill := peer(contender.FranzGo), peer(contender.WatermillKafka)
	pooled := entrant{franz.name, franz.kind, func(s *work.Spec) { s.Pooled = true }}
	b := &broker{
		name: "kafka", title: "Kafka", server: kafkaServer, warmUp: 8 * time.Second, backlog: 300_000,
		plain: franz, tuned: franz, pooled: pooled, publishers: []entrant{franz}, consumers: []entrant{franz},
	}
	briefMill := entrant{mill.name, mill.kind, shorter(3)}
	defaults := b.onDefaults()
	// Members share a topic by partition, and the job rows have more of them than the default has partitions.
	var wide []row
	for _, r := range defaults {
		if r.spec.Shape == work.Jobs {
			r.Name, r.Title, r.Headline = r.Name+"-wide", r.Title+", on 24 partitions", false
			wide = append(wide, r.on(wideKafkaServer))
		}
	}
	common := b.wide()
	for i, r := range common {
		if r.spec.Shape == work.Consume && r.spec.Size == 16 { // or one fetch would hold nearly all
			common[i] = r.with(count(1_000_000))
		}
	}
	return slices.Concat(
		headline(
			b.publish().against(mill, franz).wanting(times(3, mill), times(0.85, franz)),
			b.consume().against(briefMill, franz, entrant{"franz-go, with a pool", franz.kind, pooled.vary}).wanting(times(3, mill), times(0.85, franz)),
			b.single()),
		defaults,
		wide,
		common,
		[]row{
			b.batch().against(franz).wanting(times(0.95)),
			b.retried(),
			b.ordered(),
			b.busyKey(),
			b.transactions(),
			b.delayed("delayed", "delayed by 3 s", 3*time.Second, 30_000).slow().wanting(report.NeverEarly),
			b.lateness(time.Second, 250),
		})
}
