package wire

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
)

const replyBuffer = 4 << 10

// Login is how to introduce a connection to nsqd.
type Login struct {
	*driver.Config

	// MsgTimeout and OutputBuffer matter to subscribers; 0 leaves them to nsqd.
	MsgTimeout   time.Duration
	OutputBuffer int

	// OnClose, if set, is called once when a connection that Dial returned closes.
	OnClose func()
}

// Server is nsqd's answer to IDENTIFY.
type Server struct {
	Version             string `json:"version"`
	MaxReady            int    `json:"max_rdy_count"`
	MsgTimeoutMillis    int64  `json:"msg_timeout"`
	MaxMsgTimeoutMillis int64  `json:"max_msg_timeout"`
	TLS                 bool   `json:"tls_v1"`
	AuthRequired        bool   `json:"auth_required"`
}

// Conn is a logged-in connection. One goroutine may read while another writes.
type Conn struct {
	Reader
	Server Server

	login  Login
	socket net.Conn
	stream net.Conn // socket, or TLS over it
	closed sync.Once
}

// Dial connects to nsqd and logs in, within the dial timeout.
func Dial(ctx context.Context, address string, login Login) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, login.DialTimeout)
	defer cancel()
	socket, err := login.Dial(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
	}
	c := &Conn{login: login, socket: socket, stream: socket}
	c.Reader = NewReader(watched{c}, max(login.OutputBuffer, replyBuffer))
	if err := c.logIn(ctx, address); err != nil {
		_ = socket.Close()
		return nil, err
	}
	return c, nil
}

func (c *Conn) logIn(ctx context.Context, address string) error {
	if err := c.identify(ctx); err != nil {
		return err
	}
	if c.login.TLS != nil {
		if err := c.startTLS(ctx, address); err != nil {
			return err
		}
	}
	if c.Server.AuthRequired {
		return c.authenticate(ctx)
	}
	return nil
}

func (c *Conn) startTLS(ctx context.Context, address string) error {
	switch {
	case !c.Server.TLS:
		return fmt.Errorf("%w: this nsqd offers no TLS", driver.ErrUnsupported)
	case c.in.Buffered() > 0: // it would later be read as if TLS had vouched for it
		return fmt.Errorf("%w: plaintext came where TLS was to start", ErrProtocol)
	}
	secure, err := c.login.Handshake(ctx, c.socket, address)
	if err != nil {
		if isOutage(err) {
			return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
		}
		return err
	}
	c.stream = secure
	_, err = c.Call(ctx, nil)
	// In TLS 1.3 this is where a server turns down a client's certificate.
	if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" {
		return fmt.Errorf("%w: %w", driver.ErrDenied, alert)
	}
	return err
}

// isOutage tells a handshake that was cut short from one that either side refused.
func isOutage(err error) bool {
	if network, ok := errors.AsType[*net.OpError](err); ok {
		return network.Op == "read" || network.Op == "write"
	}
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, context.DeadlineExceeded)
}

func (c *Conn) identify(ctx context.Context) error {
	host, _ := os.Hostname() // only a label in nsqd's statistics
	short, _, _ := strings.Cut(host, ".")
	identify, err := gonsq.Identify(map[string]any{
		"client_id":           short,
		"hostname":            host,
		"user_agent":          "mq",
		"feature_negotiation": true,
		"tls_v1":              c.login.TLS != nil,
		"heartbeat_interval":  c.login.Heartbeat.Milliseconds(),
		"msg_timeout":         c.login.MsgTimeout.Milliseconds(),
		"output_buffer_size":  c.login.OutputBuffer,
	})
	if err != nil {
		return err
	}
	reply, err := c.Call(ctx, Append(bytes.Clone(gonsq.MagicV2), identify))
	if refusal, ok := errors.AsType[Refusal](err); ok {
		return fmt.Errorf("%w: a setting is past this nsqd's limits: %w", driver.ErrUnsupported, refusal)
	}
	if errors.Is(err, ErrProtocol) {
		return fmt.Errorf("%w (the URL's hosts are nsqd's TCP addresses, usually on port 4150; nsqlookupd goes in the lookupd key)", err)
	}
	if err != nil {
		return err
	}
	if err := json.Unmarshal(reply.Data, &c.Server); err != nil || c.Server.MaxReady < 1 {
		return fmt.Errorf("%w: IDENTIFY was answered with %.80q", ErrProtocol, reply.Data)
	}
	return nil
}

func (c *Conn) authenticate(ctx context.Context) error {
	_, secret, err := c.login.Login(ctx)
	if err != nil {
		return err
	}
	if secret.Reveal() == "" {
		return fmt.Errorf("%w: this nsqd wants an auth secret; give it as the URL's password", driver.ErrDenied)
	}
	auth, err := gonsq.Auth(secret.Reveal())
	if err != nil {
		return err
	}
	_, err = c.Call(ctx, Append(nil, auth))
	refusal, refused := errors.AsType[Refusal](err)
	if refused && refusal.Code() != "E_INVALID" { // which asks for TLS
		return fmt.Errorf("%w: the auth secret was not accepted (%.40q)", driver.ErrDenied, refusal.Code())
	}
	return err
}

// Call sends a request, if there is one, and returns the next frame that is no
// heartbeat. Nothing else may be reading. If ctx ends, the socket is dropped.
func (c *Conn) Call(ctx context.Context, request []byte) (Frame, error) {
	stop := context.AfterFunc(ctx, func() { _ = c.socket.Close() })
	frame, err := c.roundTrip(request)
	if !stop() {
		err = ctx.Err()
	}
	switch {
	case err != nil:
		return Frame{}, fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
	case frame.Type == gonsq.FrameTypeError:
		return Frame{}, Refusal(frame.Data).Explained()
	}
	return frame, nil
}

func (c *Conn) roundTrip(request []byte) (Frame, error) {
	for {
		if len(request) > 0 {
			if err := c.Write(request); err != nil {
				return Frame{}, err
			}
		}
		frame, err := c.Next()
		if err != nil || !frame.IsHeartbeat() {
			return frame, err
		}
		request = nop
	}
}

// Subscribe joins a channel, creating it and its topic. Nothing arrives before RDY.
func (c *Conn) Subscribe(ctx context.Context, topic, channel string) error {
	ctx, cancel := context.WithTimeout(ctx, c.login.WriteTimeout)
	defer cancel()
	reply, err := c.Call(ctx, Append(nil, gonsq.Subscribe(topic, channel)))
	if err == nil && !reply.Is("OK") {
		return reply.Unexpected()
	}
	return err
}

// AskMaxMsgSize uses up the connection to learn nsqd's max-msg-size, which it
// tells over TCP only when refusing a length. Nothing is created or stored.
func (c *Conn) AskMaxMsgSize(ctx context.Context, topic string) (int64, error) {
	announcement := binary.BigEndian.AppendUint32(Append(nil, gonsq.Publish(topic, nil)), math.MaxInt32)
	reply, err := c.Call(ctx, announcement)
	if refusal, ok := errors.AsType[Refusal](err); ok {
		if limit, size, named := refusal.Limit(); named && limit == MaxMsgSize {
			return size, nil
		}
	}
	return 0, cmp.Or(err, reply.Unexpected())
}

// Write sends commands within the write timeout.
func (c *Conn) Write(commands []byte) error {
	_ = c.socket.SetWriteDeadline(time.Now().Add(c.login.WriteTimeout)) // the write reports a closed socket
	_, err := c.stream.Write(commands)
	return err
}

// Close drops the socket. It skips TLS's farewell, which could block.
func (c *Conn) Close() {
	c.closed.Do(func() {
		_ = c.socket.Close()
		if c.login.OnClose != nil {
			c.login.OnClose()
		}
	})
}

// watched fails a read once nsqd has missed two heartbeats.
type watched struct{ *Conn }

func (w watched) Read(b []byte) (int, error) {
	_ = w.socket.SetReadDeadline(time.Now().Add(w.login.Heartbeat * 5 / 2))
	return w.stream.Read(b)
}
