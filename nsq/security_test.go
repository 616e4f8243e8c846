package nsq_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nsqio/nsq/nsqd"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

const secret = "marker-secret"

func wantNoSecret(t *testing.T, err error) {
	t.Helper()
	if strings.Contains(fmt.Sprintf("%v %+v %#v", err, err, err), secret) {
		t.Errorf("the secret is in %v", err)
	}
}

// demandSecret returns an option for nsqd, whose auth server gives the secret
// the run of the topics that match a pattern.
func demandSecret(t *testing.T, topics string) func(*nsqd.Options) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("secret") != secret {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		err := json.NewEncoder(w).Encode(map[string]any{"ttl": 3600, "authorizations": []map[string]any{
			{"topic": topics, "channels": []string{".*"}, "permissions": []string{"publish", "subscribe"}},
		}})
		if err != nil {
			t.Error(err)
		}
	}))
	t.Cleanup(server.Close)
	return func(o *nsqd.Options) { o.AuthHTTPAddresses = []string{server.Listener.Addr().String()} }
}

func roundTrip(t *testing.T, client *mq.Client, opts ...mq.SubscribeOption) {
	t.Helper()
	topic, large := "open-"+mq.NewID(), strings.Repeat("x", 300<<10)
	got := subscribe(t, client, topic, "g", opts...)
	publish(t, client, topic, "small", large)
	got.expect(t, "small", large)
}

func TestTLS(t *testing.T) {
	t.Parallel()
	ca, l := testbroker.NewCA(t), testbroker.StartLookupd(t)
	n := testbroker.StartNSQD(t, l.Register, ca.SecureNSQD, demandSecret(t, ".*"), func(o *nsqd.Options) { o.TLSRequired = nsqd.TLSRequired })
	login := mq.WithCredentials("", secret)

	var wire tap
	roundTrip(t, open(t, n.URL+"?tls_ca="+ca.File, login, wire.option()))
	if wire.count(secret)+wire.count("SUB ")+wire.count("PUB ") > 0 {
		t.Error("something went in plaintext")
	}

	awaitListed(t, l, 1)
	discovered := open(t, "nsq://?lookupd="+l.HTTPAddr, login, mq.WithTLS(ca.ClientConfig()))
	must(t, discovered.EnsureGroup(t.Context(), "counted", "g"))
	if stats, err := discovered.Stats(t.Context(), "counted"); err != nil || len(stats) != 1 {
		t.Errorf("stats over HTTPS: %+v, %v", stats, err)
	}

	_, err := tryOpen(t, n.URL, login)
	wantError(t, err, mq.ErrDenied, "tls=true")
	for _, query := range []string{"?tls_ca=" + testbroker.NewCA(t).File, "?tls=true", "?tls_server_name=other.test&tls_ca=" + ca.File} {
		_, err := tryOpen(t, n.URL+query, login)
		if _, unverified := errors.AsType[*tls.CertificateVerificationError](err); !unverified {
			t.Errorf("with %s: %v", query, err)
		}
	}
}

func TestTLSNeverFallsBackToPlaintext(t *testing.T) {
	t.Parallel()
	ca := testbroker.NewCA(t)
	plain, secure := testbroker.StartNSQD(t, demandSecret(t, ".*")), testbroker.StartNSQD(t, ca.SecureNSQD)
	for _, url := range []string{plain.URL, secure.URL + "," + plain.Addr} {
		var wire tap
		_, err := tryOpen(t, url+"?auth_secret="+secret, mq.WithTLS(ca.ClientConfig()), wire.option())
		wantError(t, err, mq.ErrUnsupported, "offers no TLS")
		if wire.count(secret) > 0 {
			t.Error("the secret went in plaintext")
		}
	}
}

func TestClientCertificates(t *testing.T) {
	t.Parallel()
	ca := testbroker.NewCA(t)
	n := testbroker.StartNSQD(t, ca.SecureNSQD, func(o *nsqd.Options) { o.TLSClientAuthPolicy = "require-verify" })
	roundTrip(t, open(t, n.URL, mq.WithTLS(ca.MutualConfig())))
	_, err := tryOpen(t, n.URL, mq.WithTLS(ca.ClientConfig()))
	wantError(t, err, mq.ErrDenied, "certificate")
}

func TestAuthSecret(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t, demandSecret(t, "^open"))
	roundTrip(t, open(t, "nsq://:"+secret+"@"+n.Addr))
	roundTrip(t, open(t, n.URL+"?auth_secret="+secret), mq.WithBroadcast())

	_, err := tryOpen(t, n.URL)
	wantError(t, err, mq.ErrDenied, "wants an auth secret")
	_, err = tryOpen(t, n.URL+"?auth_secret=wrong-"+secret)
	wantError(t, err, mq.ErrDenied, "not accepted")
	wantNoSecret(t, err)

	client := open(t, n.URL, mq.WithCredentials("anyone", secret))
	_, err = client.Subscribe(t.Context(), "closed", "g", make(arrivals))
	wantError(t, err, mq.ErrDenied, "closed")

	got := subscribe(t, client, "open", "g")
	var allowed, forbidden []*mq.Confirmation
	bodies := numbered("m", 20)
	for _, body := range bodies {
		forbidden = append(forbidden, client.PublishAsync(t.Context(), "closed", mq.Message{}))
		allowed = append(allowed, client.PublishAsync(t.Context(), "open", mq.Message{Body: []byte(body)}))
	}
	for i := range bodies {
		wantError(t, forbidden[i].Wait(t.Context()), mq.ErrDenied, "closed")
		must(t, allowed[i].Wait(t.Context()))
	}
	got.expect(t, bodies...)
}

func TestRenewedSecretAndCertificatesAreUsedAtTheNextDial(t *testing.T) {
	t.Parallel()
	before, after := testbroker.NewCA(t), testbroker.NewCA(t)
	dir := t.TempDir()
	install := func(ca *testbroker.CA) {
		for name, from := range map[string]string{"ca": ca.File, "cert": ca.Client.CertFile, "key": ca.Client.KeyFile} {
			pem, err := os.ReadFile(from)
			must(t, errors.Join(err, os.WriteFile(filepath.Join(dir, name), pem, 0o600)))
		}
	}
	mutual := func(o *nsqd.Options) { o.TLSClientAuthPolicy = "require-verify" }
	old := testbroker.StartNSQD(t, before.SecureNSQD, mutual)
	renewed := testbroker.StartNSQD(t, after.SecureNSQD, mutual, demandSecret(t, ".*"))

	var rotated atomic.Bool
	install(before)
	client := open(t, fmt.Sprintf("%s?tls_ca=%[2]s/ca&tls_cert=%[2]s/cert&tls_key=%[2]s/key", old.URL, dir),
		mq.WithCredentialsFunc(func(context.Context) (string, string, error) {
			return "", map[bool]string{false: "expired", true: secret}[rotated.Load()], nil
		}),
		mq.WithDialer(func(ctx context.Context, network, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, map[bool]string{false: address, true: renewed.Addr}[rotated.Load()])
		}))
	got := subscribe(t, client, "t", "g")

	install(after)
	rotated.Store(true)
	must(t, old.Kill())
	publish(t, client, "t", "after")
	got.expect(t, "after")
}
