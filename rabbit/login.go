package rabbit

import (
	"context"
	"crypto/subtle"
	"fmt"
	"slices"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rabbit/internal/wire"
)

// wantsExternal takes the first of the URL's mechanisms that can be used.
func wantsExternal(cfg driver.Config) (bool, error) {
	certified := cfg.TLS != nil && (len(cfg.TLS.Certificates) > 0 || cfg.TLS.GetClientCertificate != nil)
	if _, chosen := cfg.Params["auth_mechanism"]; !chosen {
		return certified && cfg.Username == "" && cfg.Password.Reveal() == "", nil
	}
	mechanisms := cfg.Params.List("auth_mechanism")
	for _, mechanism := range mechanisms {
		switch mechanism = strings.ToLower(mechanism); {
		case mechanism == "plain", mechanism == "amqplain": // which send the same
			return false, nil
		case mechanism == "external" && certified:
			return true, nil
		}
	}
	if slices.ContainsFunc(mechanisms, func(m string) bool { return strings.EqualFold(m, "external") }) {
		return false, fmt.Errorf("%w: auth_mechanism=external needs TLS with a client certificate (tls_cert and tls_key)", driver.ErrInvalid)
	}
	return false, fmt.Errorf("%w: URL key auth_mechanism must be one of plain, external", driver.ErrInvalid)
}

// account is SASL PLAIN with a password that no formatting reveals.
type account struct {
	user     string
	password driver.Secret
}

func (account) Mechanism() string  { return "PLAIN" }
func (a account) Response() string { return "\x00" + a.user + "\x00" + a.password.Reveal() }

// account returns the login of the moment.
func (s *settings) account(ctx context.Context) (account, error) {
	ctx, cancel := context.WithTimeout(ctx, s.DialTimeout)
	defer cancel()
	user, password, err := s.Login(ctx)
	if user == "" && password.Reveal() == "" { // as every AMQP client reads a URL with no account
		return account{"guest", driver.NewSecret("guest")}, err
	}
	return account{user, password}, err
}

func (s *settings) authentication(ctx context.Context) (amqp.Authentication, error) {
	if s.external {
		return &amqp.ExternalAuth{}, nil
	}
	return s.account(ctx)
}

// renewSecret tells the broker of each new token for as long as w lasts, or the broker
// would end w when the token that it logged in with expires.
func (c *conn) renewSecret(w *wire.Conn, current account) {
	ctx, cancel := c.tasks.Bind(w.Context())
	defer cancel()
	for failures := 0; driverkit.Sleep(ctx, c.Heartbeat) == nil; {
		next, err := c.account(ctx)
		same := subtle.ConstantTimeCompare([]byte(next.password.Reveal()), []byte(current.password.Reveal())) == 1
		if err == nil && (same || w.Alarm() != nil) {
			continue
		}
		if err == nil {
			err = w.UpdateSecret(ctx, next.password.Reveal())
		}
		if err == nil {
			current, failures = next, 0
		} else if failures++; ctx.Err() == nil && driverkit.WorthLogging(failures) {
			c.Logger.Warn("mq: cannot renew a RabbitMQ connection's credentials", "error", err)
		}
	}
}
