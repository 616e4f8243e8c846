package rocket

import (
	"context"
	"fmt"
	"hash/crc32"
	"strings"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

// maxNativeProperties is how far a plain client's properties may take a copy's past maxProperties.
const maxNativeProperties = 32_000

// clientProperties are those of brokerProperties that only RocketMQ's clients read, so a
// copy can keep them. The rest are the broker's marks, or would start a timer or a transaction.
var clientProperties = nameSet(`
	__SHARDINGKEY RETRY_TOPIC ORIGIN_GROUP ORIGIN_MESSAGE_ID DLQ_ORIGIN_TOPIC DLQ_ORIGIN_MESSAGE_ID MAX_RECONSUME_TIMES
	BUYER_ID TRANSFER_FLAG CORRECTION_FLAG MQ2_FLAG EXTEND_UNIQ_INFO INSTANCE_ID CORRELATION_ID REPLY_TO_CLIENT TTL
	TRACE_CONTEXT BORN_TIMESTAMP __BORNHOST`)

// isClientProperty leaves out the mark that gets mq's own messages into a FIFO topic.
func isClientProperty(name, value []byte) bool {
	return clientProperties[string(name)] && (string(name) != propertyFIFO || string(value) != fifoMark)
}

// native is the [driver.Native] of a record that has any of this.
type native struct {
	properties remoting.Properties
	flag       int
	// compression has the system flags that say so. If the body could not be inflated, it was
	// delivered as it is, and opaque is its checksum.
	compression int
	opaque      *uint32
	// shardingKey is set where it stood in for a missing key.
	shardingKey string
	// cluster is where the reply to a request goes.
	cluster string
}

func (n *native) Size() int { return len(n.properties) }

func (n *native) isZero() bool {
	return len(n.properties) == 0 && n.flag == 0 && n.compression == 0 && n.shardingKey == ""
}

// encodeWhole is encode, with whatever a plain client gave the message. A batch has no
// place for all of that.
func encodeWhole(scratch []byte, m *driver.Message, allowed messageType) (e envelope) {
	n, ok := m.Native.(*native)
	if !ok {
		e.properties, e.body = encode(scratch, m)
		return e
	}
	plain := *m
	if m.Key == n.shardingKey {
		plain.Key = ""
	}
	e.properties, e.body = encode(scratch, &plain)
	e.flag, e.born = n.flag, m.Timestamp
	for name, value := range n.properties.All() {
		refused := string(name) == propertyFIFO && allowed == typeNormal // by the proxy
		if !refused && len(e.properties)+len(name)+len(value) < maxNativeProperties {
			e.properties = remoting.AppendProperty(e.properties, string(name), string(value))
		}
	}
	switch {
	case n.opaque != nil && *n.opaque == crc32.ChecksumIEEE(e.body):
		e.sysFlag = n.compression
	case n.opaque == nil && n.compression != 0 && len(e.body) <= remoting.MaxInflated:
		e.body, e.sysFlag = remoting.Deflate(e.body, n.compression), n.compression
	}
	return e
}

func (*conn) WantsReply(request *driver.Message) bool {
	n, ok := request.Native.(*native)
	return ok && n.cluster != "" && n.properties.Get(primitive.PropertyCorrelationID) != ""
}

// Reply answers a stock producer's Request. Only a broker that it is connected to can pass
// the reply on, and none stores it for later.
func (c *conn) Reply(ctx context.Context, request, reply *driver.Message) error {
	n, _ := request.Native.(*native)
	var e envelope
	e.properties, e.body = encode(nil, reply)
	e.properties = remoting.AppendProperty(e.properties, primitive.PropertyMsgType, "reply")
	for _, name := range []string{primitive.PropertyCorrelationID, primitive.PropertyMessageReplyToClient, primitive.PropertyMessageTTL} {
		e.properties = remoting.AppendProperty(e.properties, name, n.properties.Get(name))
	}
	replies := &topic{client: c, name: n.cluster + replyTopicSuffix}
	sessions, err := reach(ctx, c.knownBrokers(), (*broker).master)
	for _, s := range sessions {
		req := replies.sendRequest(target{s.broker, 0}, e)
		req.Code = remoting.SendReply
		answer, failure := s.Call(ctx, req)
		switch {
		case failure == nil:
			return nil
		case remoting.Refused(failure, remoting.NotSupported):
			return fmt.Errorf("%w: the RocketMQ proxy passes on no reply to a stock producer's request", driver.ErrUnsupported)
		case answer == nil || !strings.Contains(answer.Remark, "push reply message"):
			err = sendError(failure, replies.name)
		}
	}
	return err
}
