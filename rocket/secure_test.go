package rocket

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	createUser  remoting.Code = 3001
	updateUser  remoting.Code = 3002
	appPassword               = "p@ss/w:rd?#%"
)

// lockedDown is a broker with TLS and ACL that creates nothing by itself.
type lockedDown struct {
	url   string
	ca    *testbroker.CA
	admin *conn
}

func TestLockedDown(t *testing.T) {
	t.Parallel()
	l := lockedDown{ca: testbroker.NewCA(t)}
	l.url = testbroker.StartRocket(t, testbroker.RocketOptions{
		Version: "5.5.1", TLS: l.ca, Brokers: []testbroker.BrokerOptions{{ACL: true, NoAutoCreate: true}},
	}).URL
	cfg := testConfig(t, l.url)
	cfg.Username, cfg.Password = testbroker.User, driver.NewSecret(testbroker.Password)
	l.admin = openDriver(t, cfg)

	t.Run("TLSVerifies", l.verifies)
	t.Run("WrongPassword", l.wrongPassword)
	t.Run("WorksOnceProvisioned", l.works)
	t.Run("PublishesWithPubAlone", l.publishesWithPubAlone)
	t.Run("FollowsARotatedSecret", l.followsARotatedSecret)
	t.Run("OverridesNoDenial", l.overridesNoDenial)
	t.Run("RepliesWithAndWithoutLabels", l.replies)
	t.Run("NamesWhatIsMissing", l.namesWhatIsMissing)
}

// newUser returns a user without any grant.
func (l lockedDown) newUser(t *testing.T) string {
	user := unique("app")
	_, err := firstSession(t, l.admin).Call(t.Context(), &remoting.Request{
		Code: createUser, Fields: []remoting.Field{remoting.Text("username", user)},
		Body: mustJSON(map[string]string{"username": user, "password": appPassword, "userType": "Normal"}),
	})
	must(t, err)
	return user
}

func (l lockedDown) open(t *testing.T, user string) *mq.Client {
	return open(t, l.url, mq.WithCredentials(user, appPassword), mq.WithTLS(l.ca.ClientConfig()))
}

func (l lockedDown) verifies(t *testing.T) {
	wrongName := l.ca.ClientConfig()
	wrongName.ServerName = "other.test"
	for _, settings := range []*tls.Config{testbroker.NewCA(t).ClientConfig(), wrongName} {
		_, err := mq.Open(t.Context(), l.url, mq.WithCredentials(testbroker.User, testbroker.Password), mq.WithTLS(settings))
		if _, ok := errors.AsType[*tls.CertificateVerificationError](err); !ok {
			t.Errorf("got %v, want the certificate refused", err)
		}
	}
	url := strings.Replace(l.url, "//", "//"+testbroker.User+":"+testbroker.Password+"@", 1) + "?tls_ca=" + l.ca.File
	must(t, open(t, url).Ping(t.Context()))
}

func (l lockedDown) wrongPassword(t *testing.T) {
	for _, opts := range [][]mq.Option{{mq.WithCredentials(testbroker.User, "marker-secret")}, {mq.WithCredentials("nobody", "marker-secret")}, nil} {
		_, err := mq.Open(t.Context(), l.url, opts...)
		if wantError(t, err, driver.ErrDenied); strings.Contains(err.Error(), "marker-secret") {
			t.Errorf("%q shows the password", err)
		}
	}
}

func (l lockedDown) works(t *testing.T) {
	topic, user := unique("orders"), l.newUser(t)
	admin := open(t, l.url, mq.WithCredentials(testbroker.User, testbroker.Password))
	must(t, admin.Provision(t.Context(), mq.Needs{User: user, ProducerGroups: []string{"shop"}, Subscribe: []mq.SubscriptionNeeds{
		{Topic: topic, Group: "g"},
		{Topic: mq.DeadLetterTopic(topic, "g"), Group: "readers"},
		{Topic: topic, Group: "live", Options: []mq.SubscribeOption{mq.WithBroadcast()}},
	}}))
	// A later plan adds to the grants of an earlier one.
	must(t, admin.Provision(t.Context(), mq.Needs{User: user, Publish: []string{topic}}))

	c := l.open(t, user)
	live := subscribe(t, c, topic, "live", nil, mq.WithBroadcast())
	retriesAndDeadLetters(t, c, topic, "g")
	live.await(t, "bad")
	got := subscribe(t, c, topic, "g", nil)
	delaysAreKept(t, c, topic, got, 300*time.Millisecond)
	transactionsResolve(t, c, topic, "shop", got)
	if stats, err := c.Stats(t.Context(), topic, "g"); err != nil || len(stats) != 1 {
		t.Errorf("Stats gave %+v, %v", stats, err)
	}
	must(t, got.Shutdown(t.Context()))
	publish(t, c, topic, text("waiting"))
	if found, err := c.Peek(t.Context(), topic, "g", 1); err != nil || len(found) != 1 {
		t.Errorf("Peek gave %v, %v", found, err)
	}
	_, err := c.Topics(t.Context())
	wantError(t, err, driver.ErrUnsupported, "administrator")
	wantError(t, c.DeleteGroup(t.Context(), topic, "g"), driver.ErrUnsupported, "administrator")
	if n, err := c.Purge(t.Context(), topic, "g"); n != 1 || err != nil {
		t.Errorf("Purge gave %d, %v", n, err)
	}

	// Provisioning fixes where a group starts, which its user could not work out.
	must(t, admin.Provision(t.Context(), mq.Needs{User: user, Subscribe: []mq.SubscriptionNeeds{{Topic: topic, Group: "late"}}}))
	publish(t, c, topic, text("new"))
	joined := subscribe(t, c, topic, "late", nil)
	if joined.await(t, "new"); joined.distinct() != 1 {
		t.Errorf("the late group got %d messages, want 1", joined.distinct())
	}
}

// The broker checks each request, so the old secret fails on sockets that stay open.
func (l lockedDown) followsARotatedSecret(t *testing.T) {
	topic, user := unique("orders"), l.newUser(t)
	admin := open(t, l.url, mq.WithCredentials(testbroker.User, testbroker.Password))
	must(t, admin.Provision(t.Context(), mq.Needs{User: user, Publish: []string{topic}, Subscribe: []mq.SubscriptionNeeds{{Topic: topic, Group: "g"}}}))
	var secret atomic.Pointer[string]
	secret.Store(new(appPassword))
	c := open(t, l.url, mq.WithCredentialsFunc(func(context.Context) (string, string, error) { return user, *secret.Load(), nil }))
	got := subscribe(t, c, topic, "g", nil)
	publish(t, c, topic, text("before"))
	got.await(t, "before")

	stale := l.open(t, user)
	_, err := firstSession(t, l.admin).Call(t.Context(), &remoting.Request{
		Code: updateUser, Fields: []remoting.Field{remoting.Text("username", user)},
		Body: mustJSON(map[string]string{"username": user, "password": "rotated"}),
	})
	must(t, err)
	secret.Store(new("rotated"))
	eventually(t, "the old secret is refused", func() bool { return errors.Is(stale.Ping(t.Context()), driver.ErrDenied) })
	publish(t, c, topic, text("after"))
	got.await(t, "after")
	_, err = c.Publish(t.Context(), unique("forbidden"), text("m"))
	wantError(t, err, driver.ErrDenied)
}

func (l lockedDown) publishesWithPubAlone(t *testing.T) {
	topic, user := unique("orders"), l.newUser(t)
	admin := open(t, l.url, mq.WithCredentials(testbroker.User, testbroker.Password))
	must(t, admin.Provision(t.Context(), mq.Needs{User: user, Publish: []string{topic}, ProducerGroups: []string{"blind"}}))
	must(t, admin.Provision(t.Context(), mq.Needs{Subscribe: []mq.SubscriptionNeeds{{Topic: topic, Group: "g"}}}))
	transactionsResolve(t, l.open(t, user), topic, "blind", subscribe(t, admin, topic, "g", nil))

	cfg := testConfig(t, l.url)
	cfg.Username, cfg.Password = user, driver.NewSecret(appPassword)
	c := openDriver(t, cfg)
	// It could not tell a half that has just been committed from one that is undecided.
	_, err := (&producers{client: c, group: "blind"}).Prepare(t.Context(), outgoing(topic, "", []byte("m")))
	wantError(t, err, driver.ErrUnsupported)

	entry := c.topicFor(driver.Address{Topic: topic}).layoutRecord()
	must(t, c.remember(t.Context(), entry, "b0:4"))
	if found, err := c.recall(t.Context(), entry); err != nil || !slices.Equal(found.values, []string{"b0:4"}) {
		t.Errorf("the record is %+v: %v", found, err)
	}
}

func (l lockedDown) overridesNoDenial(t *testing.T) {
	const deny, fallback = "Deny", "Default"
	rule := func(policy, decision, resource, action string, ips ...string) aclPolicy {
		return aclPolicy{policy, []aclEntry{{resource, []string{action}, ips, decision}}}
	}
	for name, c := range map[string]struct {
		rules  []aclPolicy
		denied bool
	}{
		"by name":              {[]aclPolicy{rule(customPolicy, deny, "Topic:payments", actionPub)}, true},
		"by prefix":            {[]aclPolicy{rule(customPolicy, deny, "Topic:pay*", actionPub)}, true},
		"by default":           {[]aclPolicy{rule(fallback, deny, "Topic:payments", actionAll)}, true},
		"of every topic":       {[]aclPolicy{rule(fallback, deny, "Topic:*", actionPub)}, true},
		"of another topic":     {[]aclPolicy{rule(customPolicy, deny, "Topic:payroll*", actionPub)}, false},
		"of another action":    {[]aclPolicy{rule(customPolicy, deny, "Topic:pay*", actionSub)}, false},
		"with an exception":    {[]aclPolicy{rule(fallback, deny, "Topic:payments", actionPub), rule(customPolicy, allow, "Topic:p*", actionPub)}, false},
		"but for one host":     {[]aclPolicy{rule(fallback, deny, "Topic:*", actionPub), rule(customPolicy, allow, "Topic:p*", actionPub, "192.0.2.1")}, true},
		"within a wider grant": {[]aclPolicy{rule(customPolicy, allow, "Topic:p*", actionPub), rule(customPolicy, deny, "Topic:pay*", actionPub)}, true},
	} {
		t.Run(name, func(t *testing.T) {
			user := l.newUser(t)
			subject := remoting.Text("subject", "User:"+user)
			for _, rule := range c.rules {
				_, err := firstSession(t, l.admin).Call(t.Context(), &remoting.Request{
					Code: remoting.CreateACL, Fields: []remoting.Field{subject}, Body: mustJSON(acl{subject.Value, []aclPolicy{rule}}),
				})
				must(t, err)
			}
			provisioning := l.admin.Provision(t.Context(), driver.Usage{User: user, Publishes: []driver.Address{{Topic: "payments"}}})
			_, publishing := l.open(t, user).Publish(t.Context(), "payments", text("m"))
			if !c.denied {
				must(t, errors.Join(provisioning, publishing))
				return
			}
			wantError(t, provisioning, driver.ErrDenied, "Topic:payments")
			wantError(t, publishing, driver.ErrDenied)
		})
	}
}

// namesWhatIsMissing leaves out each thing of a plan in turn.
func (l lockedDown) namesWhatIsMissing(t *testing.T) {
	usageOf := func(name string) driver.Usage {
		usage := subscription(name, name)
		return driver.Usage{Receives: usage.Receives[:1], ProducerGroups: []string{name}}
	}
	sample, err := l.admin.Plan(t.Context(), usageOf("x"))
	must(t, err)
	for omitted := range len(sample) + 1 {
		name, user := fmt.Sprint("plan", omitted), l.newUser(t)
		plan, err := l.admin.Plan(t.Context(), usageOf(name))
		must(t, err)
		l.createByHand(t, user, slices.Delete(slices.Clone(plan), omitted, min(omitted+1, len(plan))))

		c := l.open(t, user)
		_, err = c.Subscribe(t.Context(), name, name, mq.HandlerFunc(ignore))
		if err == nil {
			cfg := testConfig(t, l.url)
			cfg.Username, cfg.Password = user, driver.NewSecret(appPassword)
			_, err = transactor{openDriver(t, cfg)}.JoinProducers(t.Context(), name, func(context.Context, *driver.Outgoing) error { return nil })
		}
		if omitted == len(plan) {
			must(t, err)
			break
		}
		t.Logf("without %v: %v", plan[omitted], err)
		wantError(t, err, driver.ErrDenied, `"`+plan[omitted].Name[strings.Index(plan[omitted].Name, ":")+1:]+`"`)
		must(t, c.Close())
	}
}

func (l lockedDown) createByHand(t *testing.T, user string, plan []driver.Resource) {
	s, grants := firstSession(t, l.admin), map[string][]string{}
	for _, r := range plan {
		switch r.Kind {
		case "topic":
			_, err := (&topic{client: l.admin, name: r.Name}).create(t.Context(), nil, byAdministrator)
			must(t, err)
		case "group":
			must(t, s.createGroups(t.Context(), strandedTopic, r.Name))
		case "grant":
			grants[r.Name] = strings.Split(r.Detail, ",")
		}
	}
	must(t, s.grant(t.Context(), user, grants))
}
