package rocket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

// messageType is the one type of message that the proxy lets into a topic.
// Brokers store it, and do not enforce it.
type messageType string

const (
	typeNormal messageType = "NORMAL"
	typeFIFO   messageType = "FIFO"
	typeDelay  messageType = "DELAY"
	typeMixed  messageType = "MIXED"
	// typeUnknown is what the proxy says when it cannot reach the topic's broker.
	typeUnknown messageType = "UNSPECIFIED"

	propertyFIFO, fifoMark = "__SHARDINGKEY", "mq"

	// refusalLife is how long a type that forbids a message is believed.
	refusalLife = 5 * time.Second

	// The proxy drops replies while 64 KiB of them wait to be written, and that of a batch
	// has an ID for each message. So many sends of so many messages stay below that.
	proxySends, proxyBatch = 32, 24

	// proxyMemory outlasts the proxy's cache of topics and groups.
	proxyMemory = 25 * time.Second
)

type typeFinding struct {
	messageType
	at time.Time
}

var typeMismatch = regexp.MustCompile(`expected type is (\w+)`)

// expectedType reads a topic's type from the proxy's refusal of another.
func expectedType(err error) (messageType, bool) {
	if r, ok := errors.AsType[*remoting.Refusal](err); ok && r.Status == remoting.MessageIllegal {
		if match := typeMismatch.FindStringSubmatch(r.Remark); match != nil {
			return messageType(match[1]), true
		}
	}
	return "", false
}

// bestType is the type to create the topic with. Short of MIXED, the library's
// own topics are of type DELAY if they ever take a delay, as that type also
// takes a message that is due already.
func (t *topic) bestType(mixedAllowed bool) messageType {
	switch {
	case mixedAllowed:
		return typeMixed
	case !t.Internal, t.NoGroups:
		return typeNormal
	}
	return typeDelay
}

// allowedType returns the topic's type, or MIXED where nothing enforces one.
func (t *topic) allowedType(ctx context.Context, r *route) (messageType, error) {
	if !t.client.proxied {
		return typeMixed, nil
	}
	if known := t.finding.Load(); known != nil {
		return known.messageType, nil
	}
	sessions, err := reach(ctx, r.brokers(), (*broker).session)
	if err != nil {
		return "", err
	}
	found, err := t.probeType(ctx, sessions[0])
	if err == nil {
		t.finding.Store(&typeFinding{found, time.Now()})
	}
	return found, err
}

// probeType offers the proxy a plain and a delayed message for a queue that does
// not exist. It answers no request for a topic's settings.
func (t *topic) probeType(ctx context.Context, s *session) (messageType, error) {
	for _, properties := range [][]byte{nil, typeDelay.appendMark(nil)} {
		reply, err := s.Call(ctx, t.sendRequest(target{s.broker, noQueue}, envelope{properties: properties, body: []byte{0}}))
		found, mismatch := expectedType(err)
		switch {
		case mismatch && found != typeUnknown:
			return found, nil
		case mismatch, reply == nil, remoting.Refused(err, remoting.SystemBusy), remoting.Refused(err, remoting.NoPermission):
			return "", explain(err, fmt.Sprintf("asking the proxy for the type of topic %q", t.name))
		}
	}
	return typeMixed, nil
}

// admit refuses a message that a topic of the allowed type cannot take.
func (t *topic) admit(allowed messageType, delayed bool) error {
	plain := allowed == typeNormal || allowed == typeFIFO
	if allowed == typeMixed || allowed == typeDelay || plain && !delayed {
		return nil
	}
	if known := t.finding.Load(); known != nil && time.Since(known.at) > refusalLife {
		t.finding.Store(nil) // the operator may have taken the advice
	}
	reason := "the proxy confirms no commit of a half message, so mq sends none through it; make the topic NORMAL or MIXED"
	if plain {
		reason = "the proxy lets no delayed message into it; make the topic DELAY or MIXED"
	}
	return fmt.Errorf("%w: topic %q has message.type=%s, and %s, or connect to the name servers",
		driver.ErrUnsupported, t.name, allowed, reason)
}

// appendMark makes an undelayed message pass as one of this type. The mark of
// DELAY must never go on a batch: the broker would lose it and stop its timer.
func (m messageType) appendMark(properties []byte) []byte {
	switch m {
	case typeDelay:
		return remoting.AppendProperty(properties, primitive.PropertyTimerDeliverMS, "1")
	case typeFIFO:
		if remoting.Properties(properties).Get(propertyFIFO) == "" {
			return remoting.AppendProperty(properties, propertyFIFO, fifoMark)
		}
	}
	return properties
}

func (c *conn) logInToProxy(ctx context.Context) error {
	_, err := c.askNameServers(ctx, hello)
	return explain(err, "logging in to the proxy")
}

// pingThroughProxy asks for something that the proxy forwards, since it answers
// hello by itself. All such requests need a grant.
func (c *conn) pingThroughProxy(ctx context.Context) error {
	var err error
	if len(c.knownBrokers()) == 0 {
		_, err = c.listShares(ctx, selfTestTopic)
	}
	if err == nil {
		err = c.askAnyBroker(ctx, remoting.GetMinOffset, remoting.Text("topic", selfTestTopic), remoting.Number("queueId", 0))
	}
	if remoting.Refused(err, remoting.NoPermission) {
		return c.pingByRoute(ctx)
	}
	return explain(err, "ping")
}

// pingByRoute makes do with the proxy's word that a topic in use still has a broker.
func (c *conn) pingByRoute(ctx context.Context) error {
	err := c.logInToProxy(ctx)
	if err != nil {
		return err
	}
	c.mu.RLock()
	topics := slices.Collect(maps.Values(c.topics))
	c.mu.RUnlock()
	for _, t := range topics {
		if t.route.Load() == nil {
			continue
		}
		var shares map[string]share
		if shares, err = c.listShares(ctx, t.name); len(shares) > 0 {
			return nil
		}
		err = cmp.Or(err, errNoBroker)
	}
	return err
}

// Vet also creates the topic, so that one that cannot be had fails before a
// transaction begins.
func (c *conn) Vet(ctx context.Context, msg *driver.Outgoing) error {
	to, err := c.resolve(ctx, msg.To)
	if err != nil {
		return err
	}
	if err := to.admit(to.allowed, msg.DueAt.After(time.Now())); err != nil {
		return err
	}
	return to.checkGrant(ctx, to.route)
}
