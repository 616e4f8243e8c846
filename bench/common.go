package main

import (
	"time"

	"github.com/mq/mq/bench/internal/contender"
	"github.com/mq/mq/bench/internal/report"
	"github.com/mq/mq/bench/internal/work"
)

func (b *broker) publish() row { return b.publishing("publish", "`Publish` from 64 goroutines") }

func (b *broker) consume() row { return b.consuming("consume", "consume and acknowledge") }

func (b *broker) single() row {
	return b.publishing("publish-1", "`Publish` from one goroutine").with(goroutines(1)).against(b.plain).wanting(times(0.95))
}

func (b *broker) batch() row {
	return b.publishing("batch", "`PublishBatch` of 500").with(batches(500))
}

// wide returns the rows that are the same on every broker.
func (b *broker) wide() []row {
	var rows []row
	for _, v := range []struct {
		name, title string
		change      change
		route       route
		backlog     int
	}{
		{"16B", "16 B", size(16), direct, b.backlog / 3},
		{"4KiB", "4 KiB", size(4 << 10), direct, b.backlog / 6},
		{"256KiB", "256 KiB", size(256 << 10), direct, 600},
		{"tls", "over TLS", size(256), overTLS, b.backlog / 3},
		{"2ms", "2 ms away", size(256), far, b.backlog / 4},
	} {
		rows = append(rows,
			b.publishing("publish-"+v.name, "`Publish`, "+v.title).with(v.change, shorter(2)).through(v.route).level(),
			b.consuming("consume-"+v.name, "consume, "+v.title).with(v.change, count(v.backlog)).through(v.route).level())
	}

	asGroup := baseline("as a group", func(s *work.Spec) { s.Broadcast = false })
	usualBacklog := baseline("a tenth as many", shorter(10))
	library := baseline("the library", nil)
	flatMemory := report.Bound(64, report.Resident)
	return append(rows,
		b.publishing("publish-100-topics", "`Publish`, 100 topics").with(topics(100)).against(b.plain).slow().level(),
		// What is fetched before the timing starts must be a small part of the backlog.
		b.consuming("consume-100-topics", "consume, 100 topics with 64 in flight on each").against(b.pooled).slow().level().
			with(topics(100), count(max(b.backlog, 64_000)), func(s *work.Spec) { s.InFlight = 64 }),
		b.publishing("publish-1000", "`Publish` from 1,000 goroutines").with(goroutines(1000), shorter(2)).against(b.plain).level(),
		b.publishing("async", "`PublishAsync`, 256 unconfirmed").against(b.tuned).level().
			with(goroutines(1), shorter(2), func(s *work.Spec) { s.Async = true }),
		b.flowing("latency", "publish to handler at 100 msg/s", 100).against(b.plain).by(report.P99).wanting(report.Within(1, report.P99)).
			with(goroutines(1), func(s *work.Spec) { s.PerSecond, s.LowLatency = 100, true }),
		b.consuming("slow-handler", "consume while one handler takes 100 ms").against(b.pooled).level().
			with(shorter(3), func(s *work.Spec) { s.Slow = 100 * time.Millisecond }),
		b.consuming("dead-lettered", "dead-letter every message, and consume the dead letters").against().
			with(shorter(6), func(s *work.Spec) { s.DeadLetter = true }),
		b.flowing("broadcast", "broadcast, publish to handler", b.backlog/4).against(asGroup).
			with(window(4096), func(s *work.Spec) { s.Broadcast = true }),
		b.newRow("start", "`Open` and `Subscribe`, to the first message", work.Start).against(b.plain).by(report.P50).
			with(count(5), func(s *work.Spec) { s.LowLatency = true }),
		b.publishing("cli-pub", "`mq pub` of 20,000 lines").against().using(contender.CLI).with(batches(20_000), shorter(4)),
		b.consuming("cli-sub", "`mq sub` into a pipe").against(library).wanting(times(0.5, library)).using(contender.CLI).with(shorter(3)),
		b.consuming("backlog", "memory while draining 1,000,000 messages").with(count(1_000_000)).slow().
			against(usualBacklog).by(report.Resident).wanting(flatMemory),
		b.newRow("outage", "memory while publishing into an outage", work.Outage).slow().by(report.Resident).wanting(flatMemory).
			with(func(s *work.Spec) { s.Duration = 2 * time.Second }),
	)
}

// onDefaults returns the rows in which nothing is set but the concurrency.
func (b *broker) onDefaults() []row {
	jobs := func(name, title string, count int, each time.Duration, members, latecomers, concurrency, longEvery int) row {
		return b.newRow(name, title, work.Jobs).against(b.plain).slow().by(report.Slowdown).wanting(report.Bound(1.25, report.Slowdown)).
			with(func(s *work.Spec) {
				s.Count, s.JobTime, s.LongEvery, s.Members, s.Latecomers = count, each, longEvery, members, latecomers
				s.Handlers, s.InFlight, s.SlowJobs = concurrency, 0, true
			})
	}
	untuned, tuned := func(s *work.Spec) { s.InFlight = 0 }, baseline("window capped at 256", func(s *work.Spec) { s.InFlight = 256 })
	wide := baseline("window capped at 2,048", func(s *work.Spec) { s.InFlight = 2048 })
	alone := baseline("from one", func(s *work.Spec) { s.Clients = 0 })
	// Goroutines that are spread over many clients share few batches, in a transaction or not.
	plain := baseline("plain Publish from 20", func(s *work.Spec) { s.Transactional = false })
	return append(
		headline(
			jobs("jobs-24x1", "48 jobs of 200 ms, 24 members of 1", 48, 200*time.Millisecond, 24, 0, 1, 0),
			jobs("jobs-4x16", "64 jobs of 1 s, 4 members of 16", 64, time.Second, 4, 0, 16, 0),
			jobs("jobs-late", "48 jobs of 1 s wait at a member of 4, and five more start", 48, time.Second, 1, 5, 4, 0),
			jobs("jobs-mixed", "240 jobs of 20 ms, one in ten 25 times longer, 12 members of 1", 240, 20*time.Millisecond, 12, 0, 1, 10)),
		b.consuming("defaults", "consume on default options").with(untuned).against(tuned).wanting(times(0.95, tuned)),
		b.consuming("defaults-8ms", "consume on default options, 8 ms away").with(untuned, shorter(2)).away(8*time.Millisecond).against(wide).wanting(times(0.85, wide)),
		b.consuming("large-bodies", "memory while busy handlers drain bodies of 0.9 MiB").against().slow().by(report.Resident).
			with(untuned, size(900<<10), count(1000), func(s *work.Spec) { s.JobTime = 40 * time.Millisecond }),
		b.newRow("requests", "requests from 50 clients", work.Request).against(alone).wanting(times(0.8, alone)).
			with(untuned, func(s *work.Spec) { s.Duration, s.Requests, s.Clients = time.Second, true, 50 }),
		b.publishing("transactions-20", "transactions from 20 members").against(alone, plain).wanting(times(0.6, alone)).on(b.transactionServer()).
			with(func(s *work.Spec) { s.Transactional, s.Clients = true, 20 }),
		b.newRow("idle", "300 idle subscriptions", work.Idle).slow().by(report.CoreShare).wanting(report.Bound(1, report.CoreShare)).
			with(untuned, topics(300), func(s *work.Spec) { s.Duration = 10 * time.Second }))
}

func (b *broker) transactionServer() server {
	if b.isRocket {
		return txRocketServer
	}
	return b.server
}

func (b *broker) busyKey() row {
	return b.newRow("busy-key", "an ordered job behind 400 of 200 ms on another key", work.BusyKey).slow().by(report.P50).wanting(report.Bound(1000, report.P50)).
		with(count(400), keys(1), func(s *work.Spec) { s.Ordered, s.InFlight, s.JobTime = true, 0, 200*time.Millisecond })
}

func (b *broker) retried() row {
	return b.consuming("retried", "consume, every message failing once").against().
		with(shorter(6), func(s *work.Spec) { s.FailOnce = true })
}

func (b *broker) ordered() row {
	return b.consuming("ordered", "consume in order, 1,000 keys").against().
		with(shorter(3), keys(1000), func(s *work.Spec) { s.Ordered = true })
}

func (b *broker) transactions() row {
	plain := baseline("plain Publish", func(s *work.Spec) { s.Transactional = false })
	return b.publishing("transactions", "committed transactions, 64 goroutines").against(plain).wanting(times(1.0/3, plain)).
		with(shorter(2), func(s *work.Spec) { s.Transactional = true })
}

func (b *broker) delayed(name, title string, d time.Duration, messages int) row {
	return b.flowing(name, "publish to handler, "+title, messages).with(delay(d)).wanting(report.NeverEarly)
}

// lateness must be the last row of its server, since its long delays cannot be deleted.
func (b *broker) lateness(shortest time.Duration, p99Millis float64) row {
	return b.flowing("lateness", "lateness of delays at 200 msg/s, with 100,000 pending", 400).slow().
		by(report.P99).wanting(report.Bound(p99Millis, report.P99), report.NeverEarly).
		with(goroutines(8), delay(shortest), func(s *work.Spec) { s.PerSecond, s.Jitter, s.Pending = 200, time.Second, 100_000 })
}
