package mqtest

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/mqtest/internal/tap"
)

var safetyChecks = []check{
	{"19_WrongPasswordStaysSecret", wrongPasswordStaysSecret},
	{"19_RightPasswordStaysSecret", rightPasswordStaysSecret},
	{"19_TLSNeverFallsBack", tlsNeverFallsBack},
	{"19_DialsOnlyWhatItWasGiven", dialsOnlyWhatItWasGiven},
}

const markerPassword = "marker-Zq7-password"

// expectHidden looks for secret in c's log, and in c and values however printed.
func (c *client) expectHidden(secret string, values ...any) {
	c.t.Helper()
	if c.log.mentions(secret) {
		c.t.Error("the password is in the log")
	}
	if c.Client != nil {
		// Printing reads every field, so nothing may be running.
		_ = c.Close()
		values = append(values, c.Client)
	}
	for _, value := range values {
		if strings.Contains(fmt.Sprintf("%v %+[1]v %#[1]v %[1]s", value), secret) {
			c.t.Errorf("the password shows in a formatted %T", value)
		}
	}
}

// A broker with no accounts may let the client in, or the driver may refuse to
// take a password. Either way it must not show.
func wrongPasswordStaysSecret(t *trial) {
	scheme, rest, _ := strings.Cut(t.URL, "://")
	if _, hosts, ok := strings.Cut(rest, "@"); ok {
		rest = hosts
	}
	for _, fault := range []faultnet.Fault{faultnet.None, faultnet.Refuse} {
		for url, opts := range map[string][]mq.Option{
			scheme + "://" + rest: {mq.WithCredentials("stranger", markerPassword)},
			scheme + "://stranger:" + markerPassword + "@" + rest:   nil,
			scheme + "://stranger:%/" + markerPassword + "@" + rest: nil,
		} {
			c := t.newClient()
			c.net.Inject(fault)
			c.expectHidden(markerPassword, c.connect(t.faultyDriver(), url, opts...))
		}
	}
}

// Where the broker needs no password, the client is given one all the same.
func rightPasswordStaysSecret(t *trial) {
	var cfg driver.Config
	watched := tap.Driver(t.faultyDriver(), tap.Hooks{Opened: func(_ driver.Conn, opened driver.Config) { cfg = opened }})
	c := t.openOn(watched)
	if cfg.Password.Reveal() == "" {
		c = t.newClient()
		if err := c.connect(watched, t.URL, mq.WithCredentials("stranger", markerPassword)); err != nil {
			if !errors.Is(err, mq.ErrDenied) && !errors.Is(err, mq.ErrInvalid) {
				t.wantError(err, mq.ErrUnsupported, "a password that the broker has no use for")
			}
			return
		}
	}
	secret := cfg.Password.Reveal()
	if strings.Contains(cfg.Username, secret) {
		t.Skip("the password cannot be told from the user's name")
	}
	g := c.consume(uniqueName(), billing, nil)
	c.net.Inject(faultnet.Refuse)
	c.awaitFault()
	ping, publish := t.briefly("Ping", c.Ping), t.briefly("Publish", c.publishing(g.topic, message("order")))
	c.net.Heal()
	g.catchUp(mq.Message{})
	c.expectHidden(secret, ping, publish, g.sub, cfg)
}

// The client trusts nobody, so it must fail whether or not the broker offers TLS.
func tlsNeverFallsBack(t *trial) {
	c := t.newClient()
	distrust := &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}
	err := c.connect(t.Driver, t.URL, mq.WithTLS(distrust), mq.WithDialTimeout(3*time.Second))
	switch {
	case t.InProcess:
		t.wantError(err, mq.ErrUnsupported, "TLS without a socket")
	case err == nil:
		t.Error("Open succeeded with TLS asked for and no authority trusted")
	}
}

func dialsOnlyWhatItWasGiven(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	g.await(c.publish(g.topic, message("order"), delayed("delayed", time.Millisecond))...)
	dialled := c.net.Dialled()
	if t.InProcess {
		if len(dialled) > 0 {
			t.Errorf("a driver without sockets dialled %q", dialled)
		}
		return
	}

	// No broker can advertise anything to a client that reaches none.
	refused := t.newClient()
	refused.net.Inject(faultnet.Refuse)
	if refused.connect(t.Driver, t.URL) == nil || refused.net.Hits() == 0 {
		t.Fatal("Open did not reach the broker through Config.Dial")
	}
	local := true
	for _, address := range refused.net.Dialled() {
		local = local && isLoopback(address)
		if host, _, _ := net.SplitHostPort(address); !strings.Contains(t.URL, host) && !isLoopback(address) {
			t.Errorf("dialled %s, which is not in the URL", address)
		}
	}
	for _, address := range dialled {
		if ip, err := netip.ParseAddrPort(address); local && err == nil && ip.Addr().IsGlobalUnicast() && !ip.Addr().IsPrivate() {
			t.Errorf("a client of a broker on this machine dialled %s", address)
		}
	}
}

func isLoopback(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	return host == "localhost" || net.ParseIP(host).IsLoopback()
}
