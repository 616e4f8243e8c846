package remoting

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
)

// Signer has the credentials of the moment, for all of a client's connections. RocketMQ
// has no login: it checks every request, so a changed secret fails on open sockets too.
type Signer struct {
	cfg     *driver.Config
	current atomic.Pointer[Credentials]
	// renewing is held while the user's function runs, and guards renewedAt.
	renewing  chan struct{}
	renewedAt time.Time
}

// NewSigner starts from the login that cfg has.
func NewSigner(cfg *driver.Config, token driver.Secret) *Signer {
	s := &Signer{cfg: cfg, renewing: make(chan struct{}, 1)}
	s.current.Store(&Credentials{AccessKey: cfg.Username, SecretKey: cfg.Password, Token: token})
	return s
}

// Signs reports whether there is an access key.
func (s *Signer) Signs() bool { return s.credentials().AccessKey != "" }

var anonymous Credentials

func (s *Signer) credentials() *Credentials {
	if s == nil {
		return &anonymous
	}
	return s.current.Load()
}

func (s *Signer) renewable() bool { return s != nil && s.cfg.Credentials != nil }

// renew asks for the login, unless that has been done since a time. The pointer that
// credentials returns changes only with the login.
func (s *Signer) renew(ctx context.Context, since time.Time) error {
	if !s.renewable() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, s.cfg.DialTimeout)
	defer cancel()
	select {
	case s.renewing <- struct{}{}:
		defer func() { <-s.renewing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if s.renewedAt.After(since) {
		return nil
	}
	asked, old := time.Now(), s.current.Load()
	key, secret, err := s.cfg.Login(ctx)
	if err != nil {
		return err
	}
	if s.renewedAt = asked; key != old.AccessKey || secret.Reveal() != old.SecretKey.Reveal() {
		s.current.Store(&Credentials{AccessKey: key, SecretKey: secret, Token: old.Token})
	}
	return nil
}

// reconsider passes on a denial, or has its request made again if the login has changed
// since it was signed, or cannot be had for now.
func (c *Conn) reconsider(waiting call, denial *Command) {
	denial.detach()
	denied := time.Now()
	c.loops.Go(func() {
		signer := c.options.Signer
		if err := signer.renew(c.life, denied); err != nil {
			denial.Code, denial.Remark = int(SystemBusy), "the login was refused, and no other is to be had: "+err.Error()
		} else if signer.credentials() != waiting.signed {
			denial.Code, denial.Remark = int(SystemBusy), "the login has changed"
		}
		waiting.done(denial, nil)
	})
}
