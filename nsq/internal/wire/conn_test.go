package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"testing"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
)

func TestStartingTLS(t *testing.T) {
	for name, c := range map[string]struct {
		after []byte // follows the answer to IDENTIFY
		want  error
	}{
		"plaintext is not carried over": {appendFrame(nil, gonsq.FrameTypeResponse, []byte("OK")), ErrProtocol},
		"a hang-up is an outage":        {nil, driver.ErrUnavailable},
	} {
		t.Run(name, func(t *testing.T) {
			client, server := net.Pipe()
			go func() {
				request := make([]byte, 64<<10)
				_, _ = server.Read(request)
				offer := appendFrame(nil, gonsq.FrameTypeResponse, []byte(`{"max_rdy_count": 1, "tls_v1": true}`))
				_, _ = server.Write(append(offer, c.after...))
				_, _ = server.Read(request)
				_ = server.Close()
			}()
			_, err := Dial(t.Context(), "nsqd:4150", Login{Config: &driver.Config{
				TLS: new(tls.Config), DialTimeout: time.Minute, WriteTimeout: time.Minute, Heartbeat: time.Minute,
				Dial: func(context.Context, string, string) (net.Conn, error) { return client, nil },
			}})
			if !errors.Is(err, c.want) {
				t.Errorf("got %v; want %v", err, c.want)
			}
		})
	}
}
