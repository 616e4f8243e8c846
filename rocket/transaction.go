package rocket

import (
	"context"
	"errors"
	"fmt"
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

	// These are set for a half that this member prepared.
	token  string
	finder *commitFinder
	// unconfirmed says that an earlier Commit may have taken effect.
	unconfirmed bool
}

func (p *producers) Prepare(ctx context.Context, msg *driver.Outgoing) (driver.Half, error) {
	if !survives(msg.ID) || len(msg.ID) > maxShortField {
		return nil, fmt.Errorf("%w: a half message whose ID the broker may not index", driver.ErrUnsupported)
	}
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
	token := p.token + strconv.FormatUint(p.prepared.Add(1), 36)
	e.properties = remoting.AppendProperty(e.properties, propertyHalf, token)
	reply, err := to.sendEncoded(ctx, queue, e)
	if err != nil {
		return nil, err
	}
	h := &half{broker: queue.broker, topic: to.name, group: p.group, id: msg.ID, finder: p.commitFinder, token: token}
	if h.queueOffset, err = reply.Offset("queueOffset"); err != nil {
		return nil, sendError(err, to.name)
	}
	// The broker's ID for a message ends in its place in the log.
	place := reply.Text("msgId")
	if h.logOffset, err = strconv.ParseInt(place[max(len(place)-16, 0):], 16, 64); err != nil {
		return nil, sendError(fmt.Errorf("%w: no log offset in msgId", remoting.ErrMalformed), to.name)
	}
	return h, nil
}

// Commit works after a check and a rollback too, as the broker remembers no outcome.
// For that reason a second commit would publish the message again.
func (h *half) Commit(ctx context.Context) error {
	if h.unconfirmed {
		if committed, err := h.finder.find(ctx, origin{h.broker.name, h.topic, h.token}, h.id); committed || err != nil {
			return err
		}
	}
	err := h.end(ctx, primitive.TransactionCommitType)
	h.unconfirmed = h.unconfirmed || errors.Is(err, driver.ErrUnconfirmed)
	return err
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
