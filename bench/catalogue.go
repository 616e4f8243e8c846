package main

import (
	"math"
	"slices"
	"time"

	"github.com/mq/mq/bench/internal/contender"
	"github.com/mq/mq/bench/internal/report"
	"github.com/mq/mq/bench/internal/work"
)

var (
	goNSQ     = peer(contender.GoNSQ)
	plainAMQP = peer(contender.AMQP)
	tunedAMQP = peer(contender.TunedAMQP)
	watermill = peer(contender.Watermill)
	cdk       = peer(contender.CDK)
	stock     = peer(contender.Stock)

	// greedyStock has the push consumer's own prefetch, which is far above our limit.
	greedyStock = entrant{"stock client, own prefetch", contender.Stock, func(s *work.Spec) { s.InFlight = 0 }}
)

// catalogue lists every row. Those of one server run in this order.
func catalogue() []row {
	return slices.Concat(nsqRows(), rabbitRows(), rocketRows(false), rocketRows(true), natsRows(), kafkaRows(), memRows())
}

func headline(rows ...row) []row {
	for i := range rows {
		rows[i].Headline = true
	}
	return rows
}

func times(factor float64, rivals ...entrant) report.Target {
	var names []string
	for _, e := range rivals {
		names = append(names, e.name)
	}
	return report.Times(factor, report.Rate, names...)
}

func nsqRows() []row {
	b := &broker{
		name: "nsq", title: "NSQ", server: nsqServer, backlog: 150_000,
		plain: goNSQ, tuned: goNSQ, pooled: goNSQ, publishers: []entrant{goNSQ}, consumers: []entrant{goNSQ},
	}
	rows := slices.Concat(
		headline(b.publish().wanting(times(4)), b.consume().wanting(times(5)), b.single()),
		b.onDefaults(),
		b.wide(),
		[]row{
			b.publishing("publish-disk", "`Publish` past the stock memory queue").with(shorter(2)).on(stockNSQServer).level(),
			b.consuming("consume-disk", "consume past the stock memory queue").with(shorter(3)).on(stockNSQServer).level(),
			b.batch().with(shorter(2)).against(goNSQ).level(),
			b.retried().against(goNSQ),
			b.transactions(),
			b.flowing("outbox", "SQL outbox on PostgreSQL, a transaction a message, 16 goroutines", 4000).with(goroutines(16)).
				on(outboxServer).using(contender.Outbox),
			b.flowing("outbox-batch", "SQL outbox on PostgreSQL, 100 messages a transaction", 20_000).with(batches(100), goroutines(4)).
				on(outboxServer).using(contender.Outbox).wanting(report.Bound(10_000, report.Rate)),
			// The last six seconds of a delay pass in the client.
			b.delayed("delayed", "delayed by 7 s", 7*time.Second, 50_000).against(goNSQ).slow(),
			b.lateness(6500*time.Millisecond, 250),
		})
	for i, r := range rows {
		// Each topic and channel allocates its whole memory queue.
		if r.spec.TopicCount > 1 || r.spec.Count >= 1_000_000 || r.spec.Shape == work.Start {
			rows[i].server = stockNSQServer
		}
	}
	return rows
}

func rabbitRows() []row {
	b := &broker{
		name: "rabbit", title: "RabbitMQ", server: rabbitServer, warmUp: time.Second, backlog: 40_000,
		plain: plainAMQP, tuned: tunedAMQP, pooled: plainAMQP, publishers: []entrant{watermill, plainAMQP}, consumers: []entrant{watermill},
	}
	// Go CDK waits 50 ms whenever it wants more messages than the prefetch allows.
	briefCDK := entrant{cdk.name, cdk.kind, shorter(8)}
	undelayed := baseline("undelayed", delay(0))
	return slices.Concat(
		headline(
			b.publish().against(watermill, cdk, plainAMQP).
				wanting(times(1.7, watermill, cdk)),
			b.batch().against(watermill, tunedAMQP).wanting(times(0.95, tunedAMQP)),
			b.consume().against(watermill, briefCDK, plainAMQP, tunedAMQP).
				wanting(times(1.7, watermill, cdk)),
			b.single()),
		b.onDefaults(),
		b.wide(),
		[]row{
			b.retried().against(plainAMQP),
			b.ordered().against(tunedAMQP),
			b.busyKey(),
			b.transactions(),
			b.delayed("delayed", "delayed by 10 s", 10*time.Second, 10_000).slow().wanting(report.Bound(8000, report.Rate), report.NeverEarly),
			b.delayed("delayed-odd", "delayed by 2.777 s", 2777*time.Millisecond, 10_000).slow().
				against(undelayed).wanting(times(0.2, undelayed), report.NeverEarly),
			b.lateness(time.Second, 50),
		})
}

func rocketRows(version4 bool) []row {
	b := &broker{
		name: "rocket", title: "RocketMQ", server: rocketServer, isRocket: true, isRocket4: version4,
		warmUp: 8 * time.Second, backlog: 200_000,
		plain: stock, tuned: stock, pooled: greedyStock, publishers: []entrant{stock}, consumers: []entrant{greedyStock},
	}
	// At our limit the push consumer sleeps 50 ms whenever a queue's share is full.
	briefStock := entrant{stock.name, stock.kind, shorter(20)}
	// The stock client's timestamps mean nothing to RocketMQ 4, which has no timer.
	delayRivals, timerMillis := []entrant{stock}, 1000.0
	if version4 {
		b.name, b.title, delayRivals, timerMillis = "rocket4", "RocketMQ 4", nil, 0
	}
	rows := slices.Concat(
		headline(
			b.publish().wanting(times(7)),
			b.publishing("publish-keyed", "the same with a different key on each message").with(keys(math.MaxInt32)).wanting(times(2)),
			b.publishing("publish-sync-flush", "the same unkeyed, with `SYNC_FLUSH`").on(syncFlushServer).wanting(times(3)),
			b.consume().against(greedyStock, briefStock).wanting(times(3)),
			b.single()),
		b.onDefaults(),
		b.wide(),
		[]row{
			b.batch().with(shorter(2)).against(stock).level(),
			b.retried(),
			b.ordered(),
			b.busyKey(),
			b.transactions().on(txRocketServer).against(stock).wanting(times(1.3)),
			b.delayed("delayed", "delayed by 3 s", 3*time.Second, 30_000).against(delayRivals...).slow(),
			b.lateness(2*time.Second, timerMillis+250),
		})
	for i, r := range rows {
		if r.route == far {
			rows[i].server = farRocketServer
		}
	}
	return rows
}

func memRows() []row {
	b := &broker{name: "mem", title: "mem", server: memServer}
	// Blocking publishers need no window, and mempubsub sleeps 250 ms whenever it runs dry.
	unbounded := func(kind contender.Kind) entrant { return entrant{string(kind), kind, window(0)} }
	channels := []entrant{peer(contender.GoChannel), unbounded(contender.BlockingGoChannel)}
	flow := func(name, title string, messages int) row {
		return b.flowing(name, "publish to handler"+title, messages).with(window(256)).against(channels...).level()
	}
	return append(
		headline(flow("flow", "", 150_000).against(append(channels, unbounded(contender.MemPubSub))...).
			wanting(times(3), report.Bound(6, report.Allocs))),
		flow("flow-1", ", one goroutine", 50_000).with(goroutines(1)),
		flow("flow-16B", ", 16 B", 50_000).with(size(16)),
		flow("flow-4KiB", ", 4 KiB", 30_000).with(size(4<<10)),
		flow("flow-256KiB", ", 256 KiB", 1000).with(size(256<<10)),
		flow("flow-100-topics", ", 100 topics", 50_000).with(topics(100)),
	)
}
