package rocket

import (
	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

// shrinking is how much has been done to make a message fit, for [driver.Outgoing.Salvage].
type shrinking int

const (
	whole shrinking = iota
	// compressed loses nothing. A plain client's message may have come that way.
	compressed
	// trimmed leaves the body, the ID, the key and the tag.
	trimmed
	// stripped leaves the body alone. 4.9 counts properties towards its limit.
	stripped
)

func shrink(m *driver.Message, how shrinking) (e envelope) {
	e.body, e.born = m.Body, m.Timestamp
	if how == compressed || len(m.Body) == 0 {
		e.properties, e.body = encode(nil, m)
	} else if how == trimmed {
		for name, value := range map[string]string{propertyID: m.ID, primitive.PropertyKeys: m.Key, primitive.PropertyTags: m.Tag} {
			if survives(value) && len(value) <= maxShortField {
				e.properties = remoting.AppendProperty(e.properties, name, value)
			}
		}
	}
	if packed := remoting.Deflate(e.body, primitive.FlagCompressed); len(packed) < len(e.body) && len(e.body) <= remoting.MaxInflated {
		e.body, e.sysFlag = packed, primitive.FlagCompressed
	}
	return e
}
