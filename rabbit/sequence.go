package rabbit

import (
	"errors"
	"fmt"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rabbit/internal/ladder"
	"github.com/mq/mq/rabbit/internal/wire"
)

// sequence identifies messages that must be stored in their order.
type sequence struct {
	to  driver.Address
	key string
}

func (p *routed) sequence() (_ sequence, ordered bool) {
	return sequence{p.To, p.Key}, p.Key != "" && p.path == ladder.Path{}
}

var errBehindResend = fmt.Errorf("%w: an earlier message of its key must be sent again first", driver.ErrUnavailable)

func resent(err error) bool {
	return err != nil && (errors.Is(err, driver.ErrUnavailable) || errors.Is(err, driver.ErrUnconfirmed))
}

func (s *batchPart) stopIfResent(p *routed) {
	if key, ordered := p.sequence(); ordered && resent(p.Err) {
		if s.stopped == nil {
			s.stopped = map[sequence]bool{}
		}
		s.stopped[key] = true
	}
}

// keepOrder is for messages that went together and did not all arrive. One that
// was not stored, while a later one of its key may have been, must not be resent.
func (s *batchPart) keepOrder(messages []routed) {
	overtaken := map[sequence]bool{}
	for i := len(messages) - 1; i >= 0; i-- {
		p := &messages[i]
		key, ordered := p.sequence()
		switch {
		case !ordered:
		case overtaken[key] && resent(p.Err) && (errors.Is(p.Err, wire.ErrReturned) || errors.Is(p.Err, wire.ErrNacked)):
			p.Err = fmt.Errorf("%w: a queue was missing, and later messages of the key have gone ahead", driver.ErrRejected)
		case p.Err == nil, errors.Is(p.Err, driver.ErrUnconfirmed):
			overtaken[key] = true
		}
		s.stopIfResent(p)
	}
}
