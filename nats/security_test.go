package nats_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nkeys"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/internal/testbroker"
)

func start(t *testing.T, config ...string) *testbroker.NATSServer {
	t.Parallel()
	return testbroker.StartNATS(t, testbroker.NATSOptions{Config: config})
}

func roundTrip(t *testing.T, c *mq.Client) {
	t.Helper()
	topic := "t" + mq.NewID()
	got := subscribe(t, c, topic, "billing", nil)
	publish(t, c, topic, mq.Message{ID: "order"})
	equal(t, "ID", next(t, got).ID, "order")
}

func wantRefusal(t *testing.T, url string, want error, says string) {
	t.Helper()
	c, err := mq.Open(t.Context(), url)
	if err == nil {
		_ = c.Close()
	}
	if !errors.Is(err, want) || !strings.Contains(err.Error(), says) || strings.Contains(err.Error(), "s3cret") {
		t.Errorf("%s: got error %v, want %v with %q", url, err, want, says)
	}
}

func TestBadURLsAreRefused(t *testing.T) {
	server := start(t)
	for rest, says := range map[string]string{
		"/account": "no path", "?replicas=9": "replicas", "?tls_first": "tls=true", "?inbox_prefix=a.*": "inbox_prefix",
		"?msg_timeout=1ms": "at least", "?topics=a:b..c": "topics", "?groups=a:b.c": "groups", "?creds=s3cret": "creds",
	} {
		wantRefusal(t, server.URL+rest, mq.ErrInvalid, says)
	}
	wantRefusal(t, "nats://", mq.ErrInvalid, "no server")
	wantRefusal(t, server.URL+"?tls=true", mq.ErrUnsupported, "does not offer TLS")
	wantError(t, open(t, server.URL+"?replicas=3").EnsureGroup(t.Context(), "orders", "billing"), mq.ErrInvalid)
}

func TestTokens(t *testing.T) {
	server := start(t, `authorization { token: "s3cret" }`)
	roundTrip(t, open(t, "nats://:s3cret@"+server.Addr))
	roundTrip(t, open(t, "nats://s3cret@"+server.Addr))
	wantRefusal(t, "nats://:not-s3cret@"+server.Addr, mq.ErrDenied, "")
	wantRefusal(t, server.URL, mq.ErrDenied, "")
}

func TestEachLoginAsksForThePassword(t *testing.T) {
	server := start(t, `authorization { users: [{user: u1, password: s3cret1}, {user: u2, password: s3cret2}] }`)
	wantRefusal(t, "nats://u1:s3cret2@"+server.Addr, mq.ErrDenied, "")
	var user atomic.Int64
	user.Store(1)
	c := open(t, server.URL, mq.WithCredentialsFunc(func(context.Context) (string, string, error) {
		return fmt.Sprint("u", user.Load()), fmt.Sprint("s3cret", user.Load()), nil
	}))
	roundTrip(t, c)

	user.Store(2)
	reconfigure(t, server, "{user: u1, password: s3cret1}, ", "")
	roundTrip(t, c)
}

func reconfigure(t *testing.T, server *testbroker.NATSServer, old, replacement string) {
	t.Helper()
	file := filepath.Join(server.Dir(), "nats.conf")
	text, err := os.ReadFile(file)
	must(t, err)
	must(t, os.WriteFile(file, []byte(strings.Replace(string(text), old, replacement, 1)), 0o600))
	must(t, errors.Join(server.Stop(), server.Start()))
}

func TestCredentialFilesAreReadAtEachLogin(t *testing.T) {
	key := func(create func() (nkeys.KeyPair, error)) (nkeys.KeyPair, string) {
		pair, err := create()
		must(t, err)
		public, err := pair.PublicKey()
		must(t, err)
		return pair, public
	}
	sign := func(claims jwt.Claims, by nkeys.KeyPair) string {
		token, err := claims.Encode(by)
		must(t, err)
		return token
	}
	operator, operatorID := key(nkeys.CreateOperator)
	account, accountID := key(nkeys.CreateAccount)
	_, systemID := key(nkeys.CreateAccount)
	claims := jwt.NewAccountClaims(accountID)
	claims.Limits.DiskStorage, claims.Limits.MemoryStorage = -1, -1
	server := start(t, fmt.Sprintf("operator: %q\nsystem_account: %s\nresolver: MEMORY\nresolver_preload: {%s: %q, %s: %q}",
		sign(jwt.NewOperatorClaims(operatorID), operator), systemID, accountID, sign(claims, operator), systemID, sign(jwt.NewAccountClaims(systemID), operator)))

	file := filepath.Join(t.TempDir(), "user.creds")
	issue := func(by nkeys.KeyPair) {
		user, userID := key(nkeys.CreateUser)
		seed, _ := user.Seed()
		text, err := jwt.FormatUserConfig(sign(jwt.NewUserClaims(userID), by), seed)
		must(t, errors.Join(err, os.WriteFile(file, text, 0o600)))
	}
	issue(account)
	network := faultnet.New(dial)
	c := open(t, server.URL+"?creds="+file, mq.WithDialer(network.Dial))
	roundTrip(t, c)

	stranger, _ := key(nkeys.CreateAccount)
	issue(stranger)
	network.Cut()
	eventually(t, "the new file is refused", func() bool { return errors.Is(c.Ping(t.Context()), mq.ErrDenied) })
	issue(account)
	eventually(t, "the renewed file is taken", func() bool { return c.Ping(t.Context()) == nil })
}

func TestTLS(t *testing.T) {
	t.Parallel()
	ca := testbroker.NewCA(t)
	server := testbroker.StartNATS(t, testbroker.NATSOptions{TLS: ca})
	trusting := server.URL + "?tls_ca=" + ca.File
	roundTrip(t, open(t, trusting))
	wantRefusal(t, server.URL, mq.ErrInvalid, "tls=true")
	wantRefusal(t, server.URL+"?tls_ca="+testbroker.NewCA(t).File, mq.ErrUnavailable, "certificate")
	wantRefusal(t, trusting+"&tls_server_name=other.test", mq.ErrUnavailable, "certificate")

	reconfigure(t, server, "tls {", "tls { verify: true, handshake_first: true,")
	roundTrip(t, open(t, trusting+"&tls_first&tls_cert="+ca.Client.CertFile+"&tls_key="+ca.Client.KeyFile))
	wantRefusal(t, trusting+"&tls_first", mq.ErrUnavailable, "")
}

func TestAUserNeedsOnlyTheGrantsOfThePlan(t *testing.T) {
	server := start(t, `authorization { users: [{user: admin, password: pw}, {user: app, password: pw, permissions: {publish: ["none"]}}] }`)
	admin, ctx := open(t, "nats://admin:pw@"+server.Addr+"?inbox_prefix=app"), t.Context()
	needs := mq.Needs{Publish: []string{"orders"}, Request: []string{"prices"}, ProducerGroups: []string{"shop"}, Subscribe: []mq.SubscriptionNeeds{
		{Topic: "orders", Group: "billing"},
		{Topic: "orders", Group: "audit", Options: []mq.SubscribeOption{mq.WithOrdering()}},
		{Topic: "orders", Group: "cache", Options: []mq.SubscribeOption{mq.WithBroadcast()}},
	}, Respond: []mq.SubscriptionNeeds{{Topic: "prices", Group: "pricing"}}}
	must(t, admin.Provision(ctx, needs))
	must(t, admin.EnsureGroup(ctx, "secret", "billing"))
	needs.User = "app"
	wantError(t, admin.Provision(ctx, needs), mq.ErrUnsupported)
	plan, err := admin.Plan(ctx, needs)
	must(t, err)
	grants := map[string]string{"publish": `"$JS.API.STREAM.INFO.secret"`}
	for _, r := range plan {
		if what, _, _ := strings.Cut(r.Detail, ","); r.Kind == "grant" {
			grants[what] = strconv.Quote(r.Name) + ", " + grants[what]
		}
	}
	reconfigure(t, server, `publish: ["none"]`, fmt.Sprintf("publish: [%s], subscribe: [%s]", grants["publish"], grants["subscribe"]))

	c := open(t, "nats://app:pw@"+server.Addr+"?inbox_prefix=app", mq.WithMessageTimeout(time.Minute), mq.WithWriteTimeout(time.Hour))
	billing := subscribe(t, c, "orders", "billing", failFirst, mq.WithMaxAttempts(1))
	audit := subscribe(t, c, "orders", "audit", failFirst, mq.WithOrdering())
	cache := subscribe(t, c, "orders", "cache", nil, mq.WithBroadcast())
	producer, err := c.TxProducer(ctx, "shop", func(context.Context, *mq.Prepared) (mq.TxState, error) { return mq.TxCommit, nil })
	must(t, err)
	_, err = producer.Send(ctx, "orders", mq.Message{Delay: 400 * time.Millisecond}, func(context.Context, string) error { return nil })
	must(t, err)
	bodies(t, billing, 1)
	bodies(t, audit, 2)
	bodies(t, cache, 1)
	eventually(t, "the dead letter is redriven", func() bool {
		n, err := c.Redrive(ctx, "orders", "billing")
		must(t, err)
		return n == 1
	})
	_, err = c.Respond(ctx, "prices", "pricing", func(context.Context, *mq.Delivery) (mq.Message, error) { return mq.Message{}, nil })
	must(t, err)
	_, err = c.Request(ctx, "prices", mq.Message{})
	must(t, err)

	// With that write timeout, none of these may wait for a reply.
	for _, topic := range []string{"secret", "unknown"} {
		_, err = c.Publish(ctx, topic, mq.Message{})
		wantError(t, err, mq.ErrDenied)
		wantError(t, c.EnsureGroup(ctx, topic, "billing"), mq.ErrDenied)
	}
	must(t, c.Shutdown(ctx))
	wantError(t, open(t, "nats://app:pw@"+server.Addr).EnsureGroup(ctx, "orders", "billing"), mq.ErrDenied)
}
