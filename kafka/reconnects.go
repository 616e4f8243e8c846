package kafka

import (
	"io"
	"net"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mq/mq/driver"
)

// reconnects reports the broken connections that franz-go replaces without a word.
type reconnects struct {
	cfg  *driver.Config
	lost sync.Map // the addresses that have not been reached since
}

var _ interface {
	kgo.HookBrokerE2E
	kgo.HookBrokerConnect
} = (*reconnects)(nil)

func (r *reconnects) OnBrokerE2E(broker kgo.BrokerMetadata, _ int16, exchange kgo.BrokerE2E) {
	// A timeout is left out, as that is also how a poll is interrupted.
	if err := exchange.Err(); err != nil && isAny(err, io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.EPIPE) {
		if _, known := r.lost.LoadOrStore(addressOf(broker), true); !known {
			r.cfg.Logger.Warn("mq: connection lost; reconnecting", "to", addressOf(broker), "error", err)
		}
	}
}

func (r *reconnects) OnBrokerConnect(broker kgo.BrokerMetadata, _ time.Duration, _ net.Conn, err error) {
	if err != nil {
		return
	}
	if _, wasLost := r.lost.LoadAndDelete(addressOf(broker)); wasLost {
		r.cfg.Logger.Info("mq: reconnected", "to", addressOf(broker))
		if r.cfg.OnReconnect != nil {
			r.cfg.OnReconnect()
		}
	}
}

func addressOf(broker kgo.BrokerMetadata) string {
	return net.JoinHostPort(broker.Host, strconv.Itoa(int(broker.Port)))
}
