package nsq

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/mq/mq/driver"
)

const maxWebReply = 64 << 20

// web asks the HTTP servers of nsqd and nsqlookupd. It uses no proxy and follows
// no redirect, either of which would be an address that nobody gave us.
type web struct {
	transport *http.Transport
	timeout   time.Duration
	hasTLS    bool
}

func newWeb(cfg *driver.Config) *web {
	transport := &http.Transport{DialContext: cfg.Dial, TLSHandshakeTimeout: cfg.DialTimeout, IdleConnTimeout: time.Minute}
	if cfg.TLS != nil {
		transport.DialTLSContext = cfg.DialTLS
	}
	return &web{transport: transport, timeout: cfg.WriteTimeout, hasTLS: cfg.TLS != nil}
}

// getJSON decodes the reply to a GET. token, if any, is sent as a bearer token.
func getJSON[T any](ctx context.Context, w *web, server url.URL, path string, query url.Values, token driver.Secret) (T, error) {
	return callJSON[T](ctx, w, http.MethodGet, server, path, query, token)
}

// post has a server do something. It answers with no body.
func (w *web) post(ctx context.Context, server url.URL, path string, query url.Values, token driver.Secret) error {
	_, err := callJSON[struct{}](ctx, w, http.MethodPost, server, path, query, token)
	return err
}

func callJSON[T any](ctx context.Context, w *web, method string, server url.URL, path string, query url.Values, token driver.Secret) (reply T, err error) {
	ctx, cancel := context.WithTimeout(ctx, w.timeout)
	defer cancel()
	target := server.JoinPath(path)
	target.RawQuery = query.Encode()
	request, err := http.NewRequestWithContext(ctx, method, target.String(), nil)
	if err != nil {
		return reply, fmt.Errorf("%w: %w", driver.ErrInvalid, err)
	}
	request.Header.Set("Accept", "application/vnd.nsq; version=1.0")
	if bearer := token.Reveal(); bearer != "" {
		request.Header.Set("Authorization", "Bearer "+bearer)
	}
	response, err := w.transport.RoundTrip(request)
	if err != nil {
		return reply, fmt.Errorf("%w: %s %v: %w", driver.ErrUnavailable, method, target, err)
	}
	defer func() { _ = response.Body.Close() }()
	body := json.NewDecoder(io.LimitReader(response.Body, maxWebReply))

	switch response.StatusCode {
	case http.StatusOK:
		if err := body.Decode(&reply); err != nil && method == http.MethodGet {
			return reply, fmt.Errorf("%w: %s %v: %w", driver.ErrUnavailable, method, target, err)
		}
		return reply, nil
	case http.StatusUnauthorized, http.StatusForbidden:
		// An nsqd that insists on TLS says where it offers it.
		var hint struct {
			Port int `json:"https_port"`
		}
		if w.hasTLS && server.Scheme == "http" && body.Decode(&hint) == nil && hint.Port > 0 {
			server.Scheme, server.Host = "https", hostPort(server.Hostname(), hint.Port)
			return callJSON[T](ctx, w, method, server, path, query, token)
		}
		return reply, fmt.Errorf("%w: %s %v: status %d", driver.ErrDenied, method, target, response.StatusCode)
	case http.StatusNotFound:
		var problem struct{ Message string } // NOT_FOUND alone is for an unknown path
		if body.Decode(&problem) == nil && strings.HasSuffix(problem.Message, "_NOT_FOUND") {
			return reply, fmt.Errorf("%w: %s %v: %s", driver.ErrNotFound, method, target, problem.Message)
		}
	}
	return reply, fmt.Errorf("%w: %s %v: status %d", driver.ErrUnavailable, method, target, response.StatusCode)
}

func (w *web) close() { w.transport.CloseIdleConnections() }

func hostPort(host string, port int) string { return net.JoinHostPort(host, strconv.Itoa(port)) }
