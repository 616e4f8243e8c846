package rocket

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"

	"github.com/mq/mq/driver"
)

// hashKey is the hash of the stock client's HashQueueSelector.
func hashKey(key string) uint32 {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(key))
	return hash.Sum32()
}

// choose returns the queue for an undelayed message. On a user's topic a key
// waits for its own, since some group may be ordered.
func (d *destination) choose(key string) (target, error) {
	if key == "" || d.Internal {
		return d.chooseAny(key)
	}
	r := d.route
	if len(r.homes) == 0 {
		d.current(doubtedRouteLife)
		return target{}, cmp.Or(r.garbled, d.errUnwritable())
	}
	if r.unrecorded || len(r.homes) < len(r.targets) {
		d.advise()
	}
	h := r.homes[hashKey(key)%uint32(len(r.homes))]
	if h.writable && h.broker.usable() {
		return h.target, nil
	}
	d.current(doubtedRouteLife)
	if h.writable && !slices.ContainsFunc(r.targets, target.isUp) {
		return h.target, nil // dialling it keeps nobody else waiting
	}
	return target{}, d.errWaits(h)
}

// chooseAny returns the queue for a message that order does not cover. It keeps
// to its key's queue while that takes messages.
func (d *destination) chooseAny(key string) (target, error) {
	targets, homes := d.route.targets, d.route.homes
	var n uint32
	if key == "" {
		n = d.turn.Add(1)
	} else if n = hashKey(key); len(homes) > 0 {
		if h := homes[n%uint32(len(homes))]; h.writable && h.isSound() {
			return h.target, nil
		}
	}
	if len(targets) > 0 {
		if first := targets[n%uint32(len(targets))]; first.isSound() {
			return first, nil
		}
	}
	for _, will := range []func(target) bool{target.isSound, target.isUp} {
		if others := slices.DeleteFunc(slices.Clone(targets), func(t target) bool { return !will(t) }); len(others) > 0 {
			d.current(doubtedRouteLife)
			return others[n%uint32(len(others))], nil
		}
	}
	d.cornered.Store(true)
	d.current(doubtedRouteLife)
	if len(targets) == 0 {
		return target{}, d.errUnwritable()
	}
	return targets[n%uint32(len(targets))], nil
}

// advise tells the operator, once, of a layout that needs attention.
func (d *destination) advise() {
	if d.advised.Load() || d.advised.Swap(true) {
		return
	}
	if log := d.client.cfg.Logger; d.route.unrecorded {
		log.Warn("mq: this RocketMQ topic's queues are not on record, so a client that starts while a broker is down "+
			"would move its keys; provision the topic through the name servers", "topic", d.name)
	} else {
		log.Info("mq: keys keep to the queues that this RocketMQ topic first had; see how to move them in docs/rocketmq.md",
			"topic", d.name, "queues", len(d.route.targets), "for_keys", len(d.route.homes))
	}
}

func (t target) isUp() bool    { return t.broker.usable() }
func (t target) isSound() bool { return t.broker.usable() && t.broker.replicates() }

func (d *destination) errUnwritable() error {
	return fmt.Errorf("%w: no broker lets topic %q be written", driver.ErrUnavailable, d.name)
}

// errWaits says why a key cannot be sent, and how to end the wait.
func (d *destination) errWaits(h home) error {
	if h.brokerName == "" {
		return fmt.Errorf("%w: the broker that has this key's queue of topic %q is away; if none is, provision the topic again",
			driver.ErrUnavailable, d.name)
	}
	state := "is down"
	if h.broker != nil && !h.writable {
		state = "does not let it be written"
	}
	return fmt.Errorf("%w: broker %s, which has this key's queue of topic %q, %s; if that is for good, list it with: %s",
		driver.ErrUnavailable, h.brokerName, d.name, state, retiredBrokers.command(h.brokerName))
}
