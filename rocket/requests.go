package rocket

import (
	"cmp"
	"context"
	"encoding/json"
	"strconv"
	"time"

	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// pullHold is how long a broker parks a pull, and holdSweep how late it may
	// be in noticing that the time is up.
	pullHold, holdSweep = 15 * time.Second, 5 * time.Second

	pullWaits, pullHasSubscription = 2, 4
)

// queueID names a queue on one broker.
type queueID struct {
	topic string
	index int
}

// pull is what is asked of a queue.
type pull struct {
	from  int64
	count int
	tags  string        // empty for all
	hold  time.Duration // how long to wait for messages
}

func (s *session) pullRequest(q queueID, group string, p pull) *remoting.Request {
	req, flags := &remoting.Request{Code: remoting.Pull}, pullHasSubscription
	if p.hold > 0 {
		req.Hold, flags = p.hold+holdSweep, flags|pullWaits
	}
	req.Fields = []remoting.Field{
		remoting.Text("consumerGroup", group), remoting.Text("topic", q.topic), remoting.Number("queueId", q.index),
		remoting.Number("queueOffset", p.from), remoting.Number("maxMsgNums", p.count), remoting.Number("sysFlag", flags),
		remoting.Text("commitOffset", "0"), remoting.Number("suspendTimeoutMillis", p.hold.Milliseconds()),
		remoting.Text("subscription", cmp.Or(p.tags, "*")), remoting.Text("subVersion", "0"),
		remoting.Text("expressionType", "TAG"), remoting.Text("bname", s.broker.name),
	}
	return req
}

// page is the answer to a pull.
type page struct {
	records []remoting.Record
	sends   []uint64 // see [sendOf]; filled in by decode
	// next is where to go on, and first and end are the bounds of the queue.
	next, first, end int64
	// moved says that the offset asked for is not in the queue, or that an
	// operator has reset the group's.
	moved, reset bool
}

// readPage decodes the reply to a pull from an offset, into room if that suffices.
func readPage(reply *remoting.Command, from int64, room []remoting.Record) (p page, err error) {
	switch reply.Status() {
	case remoting.OK, remoting.PullEmpty, remoting.PullAgain:
	case remoting.PullMoved:
		p.moved, p.reset = true, reply.Remark == "OFFSET_RESET"
	default:
		return p, reply.Err()
	}
	var failures [3]error
	p.next, failures[0] = reply.Offset("nextBeginOffset")
	p.first, failures[1] = reply.Offset("minOffset")
	p.end, failures[2] = reply.Offset("maxOffset")
	if err := cmp.Or(failures[:]...); err != nil {
		return p, err
	}
	if !p.moved {
		p.next = max(p.next, from)
	}
	if reply.Status() != remoting.OK {
		return p, nil
	}
	p.records = room[:0]
	for rest := reply.Body; len(rest) > 0; {
		var r remoting.Record
		if r, rest, err = remoting.NextRecord(rest); err != nil {
			return p, err
		}
		if r.QueueOffset < from || r.QueueOffset >= p.next {
			return p, errOutOfPlace
		}
		p.records, from = append(p.records, r), r.QueueOffset+1
	}
	return p, nil
}

// read pulls without waiting for messages to come. A broker tells of a reset to one
// pull of a group, so only the member that serves a queue may pull under that name.
func (s *session) read(ctx context.Context, q queueID, group string, from int64, count int) (page, error) {
	reply, err := s.Call(ctx, s.pullRequest(q, group, pull{from: from, count: count}))
	if reply == nil {
		return page{}, err
	}
	return readPage(reply, from, nil)
}

// bound returns where a queue starts or ends, as code is GetMinOffset or GetMaxOffset.
func (s *session) bound(ctx context.Context, code remoting.Code, q queueID, group string) (int64, error) {
	reply, err := s.ask(ctx, code, remoting.Text("topic", q.topic), remoting.Number("queueId", q.index))
	if remoting.Refused(err, remoting.NoPermission) { // a user with Sub alone learns it from a pull
		p, err := s.read(ctx, q, group, 0, 1)
		if code == remoting.GetMinOffset {
			return p.first, err
		}
		return p.end, err
	}
	if err != nil {
		return 0, err
	}
	return reply.Offset("offset")
}

// offsetSince returns where the messages stored since a time begin, or the bound
// that otherwise names if the user may not search.
func (s *session) offsetSince(ctx context.Context, q queueID, group string, since time.Time, otherwise remoting.Code) (int64, error) {
	reply, err := s.ask(ctx, remoting.SearchOffset,
		remoting.Text("topic", q.topic), remoting.Number("queueId", q.index), remoting.Number("timestamp", since.UnixMilli()))
	if remoting.Refused(err, remoting.NoPermission) {
		return s.bound(ctx, otherwise, q, group)
	}
	if err != nil {
		return 0, err
	}
	return reply.Offset("offset")
}

// offset returns a group's stored offset. RocketMQ 4 says 0 of a young queue
// for which there is none.
func (s *session) offset(ctx context.Context, q queueID, group string) (offset int64, stored bool, err error) {
	reply, err := s.ask(ctx, remoting.QueryOffset, remoting.Text("consumerGroup", group),
		remoting.Text("topic", q.topic), remoting.Number("queueId", q.index), remoting.Text("setZeroIfNotFound", "false"))
	if remoting.Refused(err, remoting.NoSuchOffset) {
		return 0, false, nil
	}
	if err == nil {
		offset, err = reply.Offset("offset")
	}
	return offset, err == nil, err
}

// position is a group's stored offset, or else the oldest in the queue.
func (s *session) position(ctx context.Context, q queueID, group string) (int64, error) {
	offset, stored, err := s.offset(ctx, q, group)
	if stored || err != nil {
		return offset, err
	}
	return s.bound(ctx, remoting.GetMinOffset, q, group)
}

func (s *session) storeOffset(ctx context.Context, q queueID, group string, offset int64) error {
	_, err := s.ask(ctx, remoting.StoreOffset, remoting.Text("consumerGroup", group),
		remoting.Text("topic", q.topic), remoting.Number("queueId", q.index), remoting.Number("commitOffset", offset))
	return err
}

// groups lists those that have an offset or a live member on a topic.
func (s *session) groups(ctx context.Context, topic string) ([]string, error) {
	reply, err := s.ask(ctx, remoting.ListGroups, remoting.Text("topic", topic))
	if err != nil {
		return nil, err
	}
	list, err := decodeJSON[struct{ GroupList []string }](reply.Body)
	return list.GroupList, err
}

type lockedQueue struct {
	Topic      string `json:"topic"`
	BrokerName string `json:"brokerName"`
	QueueID    int    `json:"queueId"`
}

// lockRequest makes a LockQueues or an UnlockQueues.
func (s *session) lockRequest(code remoting.Code, group string, holder int64, queues []queueID) *remoting.Request {
	body := struct {
		Group  string        `json:"consumerGroup"`
		Holder string        `json:"clientId"`
		Queues []lockedQueue `json:"mqSet"`
	}{Group: group, Holder: strconv.FormatInt(holder, 10)}
	for _, q := range queues {
		body.Queues = append(body.Queues, lockedQueue{q.topic, s.broker.name, q.index})
	}
	return &remoting.Request{Code: code, Body: mustJSON(body), Fields: []remoting.Field{remoting.Text("bname", s.broker.name)}}
}

// lock takes or renews locks, which last a minute, and returns those that it got.
func (s *session) lock(ctx context.Context, group string, holder int64, queues ...queueID) (map[queueID]bool, error) {
	if len(queues) == 0 {
		return nil, nil
	}
	reply, err := s.Call(ctx, s.lockRequest(remoting.LockQueues, group, holder, queues))
	if err != nil {
		return nil, err
	}
	granted, err := decodeJSON[struct{ LockOKMQSet []lockedQueue }](reply.Body)
	held := map[queueID]bool{}
	for _, q := range granted.LockOKMQSet {
		held[queueID{q.Topic, q.QueueID}] = true
	}
	return held, err
}

// unlock frees those of the locks that holder has. Anyone may ask.
func (s *session) unlock(ctx context.Context, group string, holder int64, queues ...queueID) error {
	if len(queues) == 0 {
		return nil
	}
	_, err := s.Call(ctx, s.lockRequest(remoting.UnlockQueues, group, holder, queues))
	return err
}

// unlockSoon is unlock for a caller whose context may have ended. A lock that
// it fails to free expires.
func (s *session) unlockSoon(group string, holder int64, q queueID) {
	_ = s.Go(s.lockRequest(remoting.UnlockQueues, group, holder, []queueID{q}), func(*remoting.Command, error) {})
}

// role is the field that names a group of that sort.
type role string

const (
	consumer role = "consumerGroup"
	producer role = "producerGroup"
)

// heartbeat lists this socket as a member of a group for two minutes. It names
// no subscription, as each pull carries its own.
func (s *session) heartbeat(ctx context.Context, as role, group, clientID string) error {
	type groupData struct {
		Name         string `json:"groupName"`
		ConsumeType  string `json:"consumeType,omitempty"`
		MessageModel string `json:"messageModel,omitempty"`
		From         string `json:"consumeFromWhere,omitempty"`
	}
	body := struct {
		ClientID  string      `json:"clientID"`
		Consumers []groupData `json:"consumerDataSet,omitempty"`
		Producers []groupData `json:"producerDataSet,omitempty"`
	}{ClientID: clientID}
	if as == consumer {
		body.Consumers = []groupData{{group, "CONSUME_PASSIVELY", "CLUSTERING", "CONSUME_FROM_FIRST_OFFSET"}}
	} else {
		body.Producers = []groupData{{Name: group}}
	}
	_, err := s.Call(ctx, &remoting.Request{Code: remoting.Heartbeat, Body: mustJSON(body)})
	return err
}

func (s *session) unregister(ctx context.Context, group, clientID string) error {
	_, err := s.ask(ctx, remoting.Unregister, remoting.Text("clientID", clientID), remoting.Text(string(consumer), group))
	return err
}

// clients lists the sockets that are members of a consumer group.
func (s *session) clients(ctx context.Context, group string) ([]string, error) {
	reply, err := s.ask(ctx, remoting.ListMembers, remoting.Text("consumerGroup", group))
	if remoting.Refused(err, remoting.SystemError) { // how a broker says that there are none
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	list, err := decodeJSON[struct{ ConsumerIDList []string }](reply.Body)
	return list.ConsumerIDList, err
}

// mustJSON encodes a struct of strings and numbers, which cannot fail.
func mustJSON[T any](body T) []byte {
	b, err := json.Marshal(body)
	if err != nil {
		panic(err)
	}
	return b
}
