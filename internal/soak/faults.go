package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/internal/testbroker"
)

const (
	// registerPeriod is how often a RocketMQ broker announces itself to the name servers.
	registerPeriod = 30 * time.Second
	// routePeriod is how long clients may take to see that a route has changed.
	routePeriod = 30 * time.Second
	// rocketQueues is how many mq gives a topic on each broker.
	rocketQueues = 8
)

// faultKind is one way to disturb a run.
type faultKind struct {
	name string
	// share is how many of 100 faults are of this kind, in each of the [columns].
	share [3]int
	// seconds is roughly how long it takes there, which sets the pace of the traffic.
	seconds [3]int
	strike  func(*run, context.Context) error
}

// columns says which mix of faults a broker gets: that for nodes that confirm from
// memory, for a replicated cluster, or for RocketMQ.
var columns = map[testbroker.Name]int{
	testbroker.NSQ:    0,
	testbroker.Rabbit: 1,
	testbroker.Rocket: 2,
	testbroker.NATS:   1,
	testbroker.Kafka:  1,
}

const brokerKill = "broker-kill"

// The first kind is also every run's first fault, so that the shortest has an outage.
var faultKinds = []faultKind{
	{"broker-restart", [3]int{10, 5, 3}, [3]int{1, 12, 20}, (*run).restartBroker},
	{brokerKill, [3]int{0, 5, 5}, [3]int{1, 10, 10}, (*run).killBroker},
	{"broker-freeze", [3]int{10, 10, 8}, [3]int{2, 2, 2}, (*run).freezeBroker},
	{"rolling-restart", [3]int{0, 0, 2}, [3]int{2, 36, 50}, (*run).rollBrokers},
	{"name-server-restart", [3]int{0, 0, 2}, [3]int{2: 35}, (*run).restartNameServer},
	{"broker-added", [3]int{0, 0, 1}, [3]int{2: 10}, (*run).addBroker},
	{"broker-drained", [3]int{0, 0, 2}, [3]int{2: 35}, (*run).drainBroker},
	{"consumer-kill", [3]int{13, 13, 13}, [3]int{1, 1, 1}, func(r *run, ctx context.Context) error { return r.killWorker(ctx, mortalConsumer) }},
	{"producer-kill", [3]int{12, 12, 9}, [3]int{1, 1, 1}, func(r *run, ctx context.Context) error { return r.killWorker(ctx, mortalProducer) }},
	{"cut-links", [3]int{15, 15, 15}, [3]int{1, 1, 1}, (*run).cutLinks},
	{"refused-connections", [3]int{10, 10, 10}, [3]int{2, 2, 2}, inject(faultnet.Refuse)},
	{"black-hole", [3]int{10, 10, 10}, [3]int{2, 2, 2}, inject(faultnet.BlackHole)},
	{"unread-writes", [3]int{10, 10, 10}, [3]int{2, 2, 2}, inject(faultnet.StopReading)},
	{"withheld-replies", [3]int{10, 10, 10}, [3]int{2, 2, 2}, inject(faultnet.WithholdReplies)},
}

// schedule returns a run's faults and about how long they take. Each hundred has
// every kind's exact share, in an order that the seed gives.
func (p plan) schedule(name testbroker.Name) (kinds []faultKind, length time.Duration, err error) {
	column, known := columns[name]
	if !known {
		return nil, 0, errors.New("not a broker")
	}
	var hundred []faultKind
	var names []string
	for _, kind := range faultKinds {
		if kind.seconds[column] == 0 {
			continue
		}
		names = append(names, kind.name)
		switch p.only {
		case "":
			hundred = append(hundred, slices.Repeat([]faultKind{kind}, kind.share[column])...)
		case kind.name:
			hundred = append(hundred, kind)
		}
	}
	if len(hundred) == 0 {
		return nil, 0, fmt.Errorf("no fault is named %q here; the names are %v", p.only, names)
	}
	rest := hundred[1:]
	for random := rand.New(rand.NewPCG(p.seed, 1)); len(kinds) < p.faults; kinds = append(kinds, hundred...) {
		random.Shuffle(len(rest), func(i, j int) { rest[i], rest[j] = rest[j], rest[i] })
	}
	for _, kind := range kinds[:p.faults] {
		length += time.Duration(kind.seconds[column]) * time.Second
	}
	return kinds[:p.faults], length, nil
}

// excusable enters in the ledger a disturbance that can make messages repeat. A
// change of route breaks no link, so it is not one.
func (r *run) excusable(disturb func(*fault) error) error {
	f := fault{from: now()}
	err := disturb(&f)
	f.to = now()
	r.ledger.fault(f)
	return err
}

func (r *run) anyBroker() *testbroker.Node {
	i := r.random.IntN(len(r.cluster.brokers))
	r.logger.Info("soak: the fault falls on", "broker", i)
	return r.cluster.brokers[i]
}

func (r *run) anyWorker() *process {
	slot := r.random.IntN(len(roles))
	r.logger.Info("soak: the fault falls on", "worker", fmt.Sprint(roles[slot], " ", slot))
	return r.workers[slot].Load()
}

func (r *run) anyLength() time.Duration {
	return time.Duration(200+r.random.IntN(2500)) * time.Millisecond
}

func (r *run) restartBroker(ctx context.Context) error {
	broker := r.anyBroker()
	return r.outage(ctx, func(f *fault) error {
		r.noteNodeLost(f)
		return errors.Join(broker.Stop(), broker.Start())
	})
}

func (r *run) killBroker(ctx context.Context) error {
	broker := r.anyBroker()
	return r.outage(ctx, func(f *fault) error {
		err := broker.Kill()
		if r.noteNodeLost(f); r.name == testbroker.Rocket {
			f.timerLead = timerLead(broker.Dir(), f.from)
			r.logger.Info("soak: the broker's timer goes back", "by", f.timerLead)
		}
		return errors.Join(err, broker.Start())
	})
}

func (r *run) freezeBroker(ctx context.Context) error {
	broker, length := r.anyBroker(), r.anyLength()
	return r.outage(ctx, func(*fault) error {
		return errors.Join(broker.Pause(), backoff.Sleep(ctx, length), broker.Resume())
	})
}

// rollBrokers restarts each broker in turn. While one is away a producer starts,
// which must send each key where its predecessor did.
func (r *run) rollBrokers(ctx context.Context) error {
	for _, broker := range r.cluster.brokers {
		if err := r.outage(ctx, func(f *fault) error {
			r.noteNodeLost(f)
			return errors.Join(broker.Stop(), r.workers[mortalProducer].Load().kill(), r.replace(ctx, mortalProducer), broker.Start())
		}); err != nil {
			return err
		}
	}
	return nil
}

// noteNodeLost names the timer that can hold a message up after a node has gone.
func (r *run) noteNodeLost(f *fault) {
	if r.name == testbroker.Rabbit {
		f.timerLag = deadLetterRetry
	}
}

// restartNameServer has a producer start as soon as it can, when the name server
// has heard from only some of the brokers.
func (r *run) restartNameServer(ctx context.Context) error {
	server := r.cluster.rocket.NameServers[0]
	if err := errors.Join(server.Stop(), server.Start()); err != nil {
		return err
	}
	whole := time.Now().Add(registerPeriod)
	return errors.Join(r.killWorker(ctx, mortalProducer), backoff.Sleep(ctx, time.Until(whole)))
}

// addBroker extends the application's topics to a new broker, as an operator
// would, and leaves the rest to mq.
func (r *run) addBroker(context.Context) error {
	broker := r.cluster.rocket.AddBroker(r.t, stockRocketBroker)
	r.cluster.brokers = append(r.cluster.brokers, broker.Node)
	return errors.Join(broker.CreateTopic(mainTopic, rocketQueues), broker.CreateTopic(orderedTopic, rocketQueues))
}

// drainBroker takes write permission from one of the first two brokers, which have
// every topic, until all clients have seen that.
func (r *run) drainBroker(ctx context.Context) error {
	broker := r.cluster.rocket.Brokers[r.random.IntN(2)]
	r.logger.Info("soak: the fault falls on", "broker", broker.Name)
	if err := cmp.Or(broker.SetWritable(false), backoff.Sleep(ctx, routePeriod)); err != nil {
		return err
	}
	_, err := r.awaitProgress(ctx, wedgeLimit)
	return errors.Join(err, broker.SetWritable(true))
}

func (r *run) killWorker(ctx context.Context, slot int) error {
	return errors.Join(r.excusable(func(*fault) error { return r.workers[slot].Load().kill() }), r.replace(ctx, slot))
}

// cutLinks waits, if need be, for a worker to have links again after an earlier fault.
func (r *run) cutLinks(ctx context.Context) error {
	worker := r.anyWorker()
	return r.excusable(func(*fault) (err error) {
		for range 100 {
			worker.order(orderCut, 0, 0)
			if err = worker.awaitHealing(); err == nil || backoff.Sleep(ctx, 100*time.Millisecond) != nil {
				break
			}
		}
		return err
	})
}

func inject(networkFault faultnet.Fault) func(*run, context.Context) error {
	return func(r *run, _ context.Context) error {
		worker, length := r.anyWorker(), r.anyLength()
		return r.excusable(func(*fault) error {
			worker.order(orderInject, int(networkFault), int(length.Milliseconds()))
			return worker.awaitHealing()
		})
	}
}

// outage has a broker taken away and brought back, and times the return of traffic.
func (r *run) outage(ctx context.Context, awayAndBack func(*fault) error) error {
	return r.excusable(func(f *fault) error {
		f.outage = true
		if err := awayAndBack(f); err != nil {
			return err
		}
		waits, err := r.awaitProgress(ctx, wedgeLimit)
		r.logger.Info("soak: the workers followed the broker's return", "after", waits)
		if r.name == testbroker.Rocket || r.name == testbroker.Kafka {
			// One consumer must be prompt; the other may wait for its share.
			r.slowestShare = max(r.slowestShare, waits[lastingConsumer], waits[mortalConsumer])
			waits[lastingConsumer] = min(waits[lastingConsumer], waits[mortalConsumer])
			waits[mortalConsumer] = waits[lastingConsumer]
		}
		r.slowestStart = max(r.slowestStart, slices.Max(waits[:]))
		return err
	})
}
