package nsq

import (
	"errors"
	"fmt"
	"math"
	"net/url"
	"slices"
	"strings"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/nsq/internal/wire"
)

const (
	keyLookupd       = "lookupd"
	keyLookupdPoll   = "lookupd_poll_interval"
	keyLookupdToken  = "lookupd_token"
	keyNSQDHTTP      = "nsqd_http"
	keyAuthSecret    = "auth_secret"
	keyBare          = "bare"
	keyBroadcastOnly = "broadcast_only"
	keyMaxMsgSize    = "max_msg_size"
	keyMaxBodySize   = "max_body_size"
	keyMaxReqTimeout = "max_req_timeout"
	keyOutputBuffer  = "output_buffer_size"
)

var keys = []string{
	keyLookupd, keyLookupdPoll, keyLookupdToken, keyNSQDHTTP, keyAuthSecret, keyBare, keyBroadcastOnly,
	keyMaxMsgSize, keyMaxBodySize, keyMaxReqTimeout, keyOutputBuffer, driverkit.KeyTopics,
}

// What NSQ's servers use unless they are told otherwise.
const (
	stockTCPPort       = 4150
	stockHTTPPort      = 4151
	stockHTTPSPort     = 4152
	stockLookupdPort   = 4161
	stockMaxMsgSize    = 1 << 20
	stockMaxBodySize   = 5 << 20
	stockMemQueueSize  = 10_000
	stockMaxReqTimeout = time.Hour
)

// defaultOutputBuffer has nsqd send a window of small messages in several parts,
// so that we work on one while it fills the next.
const defaultOutputBuffer = 32 << 10

type settings struct {
	*driver.Config
	nsqds        []string
	nsqdHTTP     []url.URL
	lookupds     []url.URL
	lookupdPoll  time.Duration
	lookupdToken driver.Secret
	bare         bool

	// topics are translated at the wire, so all else has the program's names.
	topics        driverkit.Aliases
	broadcastOnly []string // patterns for the topics that keep nothing for a group

	maxMsgSize    int // 0 to ask nsqd
	maxBodySize   int
	maxReqTimeout time.Duration
	outputBuffer  int
}

func readSettings(cfg driver.Config) (*settings, error) {
	s := &settings{Config: &cfg, lookupdToken: cfg.Params[keyLookupdToken]}
	for _, host := range cfg.Hosts {
		if address := driver.WithPort(host, stockTCPPort); !slices.Contains(s.nsqds, address) {
			s.nsqds = append(s.nsqds, address)
		}
	}
	var errs [11]error
	p := cfg.Params
	s.Password, errs[0] = readSecret(cfg)
	s.lookupds, errs[1] = s.readLookupds()
	s.nsqdHTTP, errs[2] = s.readNSQDHTTP()
	s.lookupdPoll, errs[3] = p.Duration(keyLookupdPoll, time.Second)
	s.bare, errs[4] = p.Bool(keyBare, false)
	s.maxMsgSize, errs[5] = p.Int(keyMaxMsgSize, 0, 1<<10, math.MaxInt32)
	s.maxBodySize, errs[6] = p.Int(keyMaxBodySize, stockMaxBodySize, 1, math.MaxInt32)
	s.maxReqTimeout, errs[7] = p.Duration(keyMaxReqTimeout, stockMaxReqTimeout)
	s.outputBuffer, errs[8] = p.Int(keyOutputBuffer, defaultOutputBuffer, 64, 16<<20)
	s.broadcastOnly, errs[9] = readTopicPatterns(p, keyBroadcastOnly)
	s.topics, errs[10] = driverkit.ReadAliases(p, driverkit.KeyTopics, gonsq.IsValidTopicName)
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	return s, s.check()
}

func (s *settings) check() error {
	switch {
	case len(s.nsqds)+len(s.lookupds) == 0:
		return fmt.Errorf("%w: the URL names no server; write nsq://HOST:4150 or nsq://?lookupd=HOST:4161", driver.ErrInvalid)
	case s.Path != "":
		return fmt.Errorf("%w: an nsq:// URL has no path", driver.ErrInvalid)
	case len(s.lookupds) == 0 && (s.lookupdToken.Reveal() != "" || s.Params.Text(keyLookupdPoll) != ""):
		return fmt.Errorf("%w: URL keys %s and %s need the key %s", driver.ErrInvalid, keyLookupdToken, keyLookupdPoll, keyLookupd)
	case s.Heartbeat < time.Second:
		return fmt.Errorf("%w: nsqd takes no heartbeat under 1s", driver.ErrUnsupported)
	case s.MessageTimeout != 0 && s.MessageTimeout < time.Second:
		return fmt.Errorf("%w: nsqd takes no msg_timeout under 1s", driver.ErrUnsupported)
	}
	return nil
}

// readTopicPatterns reads a list of topics, in which * stands for any text.
func readTopicPatterns(params driver.Params, key string) ([]string, error) {
	patterns := params.List(key)
	for _, pattern := range patterns {
		if err := driver.CheckName("topic", strings.ReplaceAll(pattern, "*", "x")); err != nil {
			return nil, fmt.Errorf("URL key %s: %w", key, err)
		}
	}
	return patterns, nil
}

func readSecret(cfg driver.Config) (driver.Secret, error) {
	password, key := cfg.Password.Reveal(), cfg.Params.Text(keyAuthSecret)
	switch {
	case password != "" && key != "" && password != key:
		return driver.Secret{}, fmt.Errorf("%w: the password and URL key %s differ; give one of them", driver.ErrInvalid, keyAuthSecret)
	case password != "":
		return cfg.Password, nil
	case key == "" && cfg.Username != "":
		return driver.Secret{}, fmt.Errorf("%w: NSQ has no user names; its auth secret is the password, as in nsq://:SECRET@HOST", driver.ErrInvalid)
	}
	return cfg.Params[keyAuthSecret], nil
}

// readLookupds assumes plain HTTP, which is all that nsqlookupd speaks, but
// does not assume that a user who asked for TLS wants a token sent that way.
func (s *settings) readLookupds() ([]url.URL, error) {
	unspelt := slices.ContainsFunc(s.Params.List(keyLookupd), func(text string) bool { return !strings.Contains(text, "://") })
	if unspelt && s.TLS != nil && s.lookupdToken.Reveal() != "" {
		return nil, fmt.Errorf("%w: with TLS and %s, start each address in URL key %s with https://, or with http:// to send the token in plaintext",
			driver.ErrInvalid, keyLookupdToken, keyLookupd)
	}
	return readEndpoints(s.Params, keyLookupd, "http", stockLookupdPort)
}

func (s *settings) readNSQDHTTP() ([]url.URL, error) {
	if s.TLS != nil {
		return readEndpoints(s.Params, keyNSQDHTTP, "https", stockHTTPSPort)
	}
	return readEndpoints(s.Params, keyNSQDHTTP, "http", stockHTTPPort)
}

// readEndpoints reads a list of HTTP servers. The scheme and port are for those
// written without a scheme.
func readEndpoints(params driver.Params, key, scheme string, port int) ([]url.URL, error) {
	var endpoints []url.URL
	for _, text := range params.List(key) {
		if !strings.Contains(text, "://") {
			host, path, _ := strings.Cut(text, "/")
			text = scheme + "://" + driver.WithPort(host, port) + "/" + path
		}
		u, err := url.Parse(text)
		if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.User != nil || u.RawQuery != "" {
			return nil, fmt.Errorf("%w: URL key %s must list addresses such as host:%d or https://host, without credentials", driver.ErrInvalid, key, port)
		}
		// go-nsq's users often write out the path that it asks.
		u.Path = strings.TrimSuffix(strings.TrimSuffix(u.Path, "/"), "/lookup")
		if !slices.Contains(endpoints, *u) {
			endpoints = append(endpoints, *u)
		}
	}
	return endpoints, nil
}

func (s *settings) login() wire.Login {
	return wire.Login{Config: s.Config}
}
