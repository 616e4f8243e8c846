package rocket

import (
	"context"
	"fmt"
	"math"
	"strconv"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

// transactor is a conn that speaks to the brokers themselves, which confirm a commit.
type transactor struct{ *conn }

// half is where a broker keeps a prepared message.
type half struct {
	broker                 *broker
	topic, group, id       string
	queueOffset, logOffset int64
	// checked says that this is the copy that the broker made to ask about it.
	checked bool
}

func (p *producers) Prepare(ctx context.Context, msg *driver.Outgoing) (driver.Half, error) {
	to, err := p.client.resolve(ctx, msg.To)
	if err != nil {
		return nil, err
	}
	queue, err := to.choose(msg.Key)
	if err == nil {
		err = to.checkSearchable(ctx, queue.broker)
	}
	if err != nil {
		return nil, err
	}
	e := envelope{sysFlag: primitive.TransactionPreparedType, producerGroup: p.group}
	e.properties, e.body = encode(make([]byte, 0, 256), &msg.Message)
	e.properties = remoting.AppendProperty(e.properties, primitive.PropertyTransactionPrepared, "true")
	e.properties = remoting.AppendProperty(e.properties, primitive.PropertyProducerGroup, p.group)
	e.properties = remoting.AppendProperty(e.properties, propertyHalf, p.token+strconv.FormatUint(p.prepared.Add(1), 36))
	reply, err := to.sendEncoded(ctx, queue, e)
	if err != nil {
		return nil, err
	}
	h := &half{broker: queue.broker, topic: to.name, group: p.group, id: reply.Text("msgId")}
	if h.queueOffset, err = reply.Offset("queueOffset"); err != nil {
		return nil, sendError(err, to.name)
	}
	// The broker's ID for a message ends in its place in the log.
	if h.logOffset, err = strconv.ParseInt(h.id[max(len(h.id)-16, 0):], 16, 64); err != nil {
		return nil, sendError(fmt.Errorf("%w: no log offset in msgId", remoting.ErrMalformed), to.name)
	}
	if survives(msg.ID) {
		h.id = msg.ID
	}
	return h, nil
}

// Commit works after a check and a rollback too, as the broker remembers no outcome.
func (h *half) Commit(ctx context.Context) error {
	return h.end(ctx, primitive.TransactionCommitType)
}

func (h *half) Rollback(ctx context.Context) error {
	return h.end(ctx, primitive.TransactionRollbackType)
}

func (h *half) end(ctx context.Context, outcome int) error {
	s, err := h.broker.master(ctx)
	if err != nil {
		return err
	}
	_, err = s.ask(ctx, remoting.EndTransaction,
		remoting.Text("topic", h.topic), remoting.Text("producerGroup", h.group),
		remoting.Number("tranStateTableOffset", h.queueOffset), remoting.Number("commitLogOffset", h.logOffset),
		remoting.Number("commitOrRollback", outcome), remoting.Text("fromTransactionCheck", strconv.FormatBool(h.checked)),
		remoting.Text("msgId", h.id), remoting.Text("transactionId", h.id))
	if remoting.Refused(err, remoting.NoReplica) { // here it means that the broker has become one
		return h.broker.errMasterless()
	}
	return sendError(err, h.topic)
}

// checkSearchable refuses a half message where [broker.hasCommitted] could not
// work, so that mq keeps the message itself.
func (t *topic) checkSearchable(ctx context.Context, b *broker) error {
	s, err := b.master(ctx)
	if err != nil {
		return err
	}
	searchable := s.indexes
	if known := t.searchable.Load(); searchable && known != nil {
		searchable = *known
	} else if searchable && t.client.credentials.AccessKey != "" {
		reply, err := s.search(ctx, t.name, propertyHalf)
		if reply == nil {
			return explain(err, fmt.Sprintf("checking topic %q", t.name))
		}
		searchable = !remoting.Refused(err, remoting.NoPermission)
		t.searchable.Store(new(searchable))
	}
	if !searchable {
		return fmt.Errorf("%w: a half message for topic %q, whose index cannot be read", driver.ErrUnsupported, t.name)
	}
	return nil
}

// search returns the latest records that have an ID.
func (s *session) search(ctx context.Context, topic, id string) (*remoting.Command, error) {
	const namesakes = 3 // as many of the largest messages as a frame holds
	return s.ask(ctx, remoting.QueryMessages, remoting.Text("topic", topic), remoting.Text("key", id),
		remoting.Number("maxNum", namesakes), remoting.Text("beginTimestamp", "0"), remoting.Number("endTimestamp", int64(math.MaxInt64)))
}

// hasCommitted looks in the broker's index for the message of a half. A busy
// broker asks about halves whose commits it has confirmed but not yet noted, and
// the checker's answer would publish them again. In doubt it says no.
func (b *broker) hasCommitted(ctx context.Context, topic, id, token string) bool {
	s, err := b.session(ctx)
	if err != nil || id == "" {
		return false
	}
	reply, err := s.search(ctx, topic, id)
	if err != nil {
		return false
	}
	for rest := reply.Body; len(rest) > 0; {
		var record remoting.Record
		if record, rest, _ = remoting.NextRecord(rest); string(record.Topic) == topic && record.Properties.Get(propertyHalf) == token {
			return true
		}
	}
	return false
}
