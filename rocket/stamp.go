package rocket

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// stamp is one broker's place in a topic's [layout]. A route is all that the proxy
// shows to a publisher, so the layout is repeated in what each broker adds to it:
// the topic's topicSysFlag, of which RocketMQ uses only the two lowest bits.
// Only those who may create topics can set it.
type stamp struct {
	// first and queues are the broker's block, of total queues on so many serving brokers.
	first, queues, total, brokers int
}

const rocketFlags = 0b11

// stampField is where a number lies in topicSysFlag.
type stampField struct {
	value       *int
	shift, bits int
}

func (s *stamp) fields() []stampField {
	return []stampField{{&s.first, 2, 9}, {&s.queues, 11, 7}, {&s.total, 18, 9}, {&s.brokers, 27, 4}}
}

func readStamp(flag int) (s stamp) {
	for _, f := range s.fields() {
		*f.value = flag >> f.shift & (1<<f.bits - 1)
	}
	return s
}

// flagFor returns a broker's stamp, or 0 if the layout is too large for stamps.
func (l layout) flagFor(broker string) (flag int) {
	s := stamp{total: l.size(), brokers: len(l.serving())}
	widest, first := 0, 0
	for _, block := range l {
		if block.broker == broker && !block.retired {
			s.first, s.queues = first, block.queues
		}
		widest, first = max(widest, block.queues), first+block.queues
	}
	largest := stamp{s.total, widest, s.total, s.brokers}
	if slices.ContainsFunc(largest.fields(), func(f stampField) bool { return *f.value >= 1<<f.bits }) {
		return 0
	}
	for _, f := range s.fields() {
		flag |= *f.value << f.shift
	}
	return flag
}

// stampedLayout returns nil if no broker has a stamp. The queues that none
// accounts for are on brokers that are away, or retired if all the others are here.
func stampedLayout(shares map[string]share) (l layout) {
	names := slices.DeleteFunc(slices.Collect(maps.Keys(shares)), func(name string) bool { return shares[name].stamp.total == 0 })
	if len(names) == 0 {
		return nil
	}
	slices.SortFunc(names, func(a, b string) int { return cmp.Compare(shares[a].stamp.first, shares[b].stamp.first) })
	whole, here := shares[names[0]].stamp, 0
	skipTo := func(queue int) {
		if gap := queue - l.size(); gap > 0 {
			l = append(l, block{queues: gap})
		}
	}
	for _, name := range names {
		s := shares[name].stamp
		if s.total != whole.total || s.brokers != whole.brokers || s.queues > 0 && s.first < l.size() {
			return layout{{queues: 1}} // they are being changed, so every key waits
		}
		if s.queues > 0 {
			skipTo(s.first)
			l, here = append(l, block{broker: name, queues: s.queues}), here+1
		}
	}
	skipTo(whole.total)
	for i := range l {
		l[i].retired = l[i].broker == "" && here == whole.brokers
	}
	return l
}

// restamp brings the topic's stamps up to date, and changes nothing else of it.
func (t *topic) restamp(ctx context.Context) error {
	r, err := t.lookUp(ctx)
	if r == nil || r.layout == nil || r.layout.has("") {
		return err
	}
	return driverkit.Each(r.shares, func(_ int, share share) error {
		flag := r.layout.flagFor(share.broker.name)
		if share.stamp == readStamp(flag) {
			return nil
		}
		s, err := share.broker.master(ctx)
		if err == nil && s.version >= remoting.Version5 { // no proxy serves an older one
			err = s.setFlag(ctx, t.name, flag)
		}
		return explain(err, fmt.Sprintf("stamping topic %q on broker %s", t.name, share.broker.name))
	})
}

func (s *session) setFlag(ctx context.Context, topic string, flag int) error {
	reply, err := s.ask(ctx, remoting.GetTopicConfig, remoting.Text("topic", topic))
	if err != nil {
		return err
	}
	config, err := decodeJSON[struct {
		ReadQueueNums, WriteQueueNums, Perm, TopicSysFlag int
		TopicFilterType                                   string
		Order                                             bool
	}](reply.Body)
	if err != nil {
		return err
	}
	_, err = s.Call(ctx, &remoting.Request{Code: remoting.CreateTopic, Fields: []remoting.Field{ // attributes that it does not name stay
		remoting.Text("topic", topic), remoting.Text("defaultTopic", templateTopic),
		remoting.Number("readQueueNums", config.ReadQueueNums), remoting.Number("writeQueueNums", config.WriteQueueNums),
		remoting.Number("perm", config.Perm), remoting.Text("topicFilterType", config.TopicFilterType),
		remoting.Text("order", strconv.FormatBool(config.Order)), remoting.Number("topicSysFlag", config.TopicSysFlag&rocketFlags|flag),
	}})
	return err
}
