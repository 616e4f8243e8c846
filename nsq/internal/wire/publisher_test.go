package wire

import (
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
)

func TestEachRequestHasTheWholeWriteTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const timeout = 10 * time.Second
		client, server := net.Pipe()
		go func() { _, _ = io.Copy(io.Discard, server) }()
		conn := &Conn{login: Login{Config: &driver.Config{WriteTimeout: timeout}}, socket: client, stream: client, Reader: NewReader(client, replyBuffer)}
		p := NewPublisher(conn, func(error) {})
		defer func() { _ = p.Close() }()
		var r Request
		r.Publish("t", 0, nil, []byte("m"))

		for _, pause := range []time.Duration{0, 0, 3 * timeout, 0} {
			time.Sleep(pause)
			time.AfterFunc(timeout*9/10, func() { _, _ = server.Write(appendFrame(nil, gonsq.FrameTypeResponse, []byte("OK"))) })
			if result := p.Do(t.Context(), &r); result != (Result{Confirmed: 1}) {
				t.Fatalf("a slow reply gave %+v", result)
			}
		}
		began := time.Now()
		if result := p.Do(t.Context(), &r); result.InDoubt != 1 || time.Since(began) != timeout || !p.Broken() {
			t.Errorf("no reply gave %+v after %v", result, time.Since(began))
		}
	})
}
