package rocket

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqtest"
	"github.com/mq/mq/rocket/internal/remoting"
)

func needProxy(t *testing.T) {
	if os.Getenv("ROCKETMQ_PROXY") == "" {
		t.Skip("rocketmq-proxy listens on every interface, so it starts only with ROCKETMQ_PROXY=1")
	}
}

// operated stands in for an operator, who makes each topic and group through
// the name server in URL key admin just before a client of the proxy needs it.
type operated struct {
	transactionless
	admin driver.Config
}

// transactionless is all that the driver is through the proxy.
type transactionless interface {
	driver.Conn
	driver.Vetter
	driver.Inspector
	driver.Provisioner
	driver.Browser
	driver.Administrator
	driver.Historian
}

type operatedDriver struct{}

var made sync.Map

func (operatedDriver) Keys() []string { return append(Driver.Keys(), "admin") }

func (operatedDriver) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	c, err := Driver.Open(ctx, cfg)
	if err != nil {
		return nil, err
	}
	return operated{c.(*conn), driver.Config{
		Hosts: cfg.Params.List("admin"), Dial: new(net.Dialer).DialContext, Logger: slog.New(slog.DiscardHandler),
		DialTimeout: longWait, WriteTimeout: longWait, Heartbeat: longWait, Traits: cfg.Traits,
	}}, nil
}

// provide leaves a failure for the client to find.
func (o operated) provide(ctx context.Context, usage driver.Usage) {
	key := fmt.Sprint(o.admin.Hosts, usage)
	if _, done := made.Load(key); done {
		return
	}
	if o.Provision(ctx, usage) == nil {
		made.Store(key, true)
	}
}

func (o operated) Provision(ctx context.Context, usage driver.Usage) error {
	admin, err := Driver.Open(ctx, o.admin)
	if err != nil {
		return err
	}
	defer func() { _ = admin.Close() }()
	return admin.(driver.Provisioner).Provision(ctx, usage)
}

func (o operated) Publish(ctx context.Context, batch []*driver.Outgoing) {
	for _, messages := range byAddress(batch) {
		o.provide(ctx, driver.Usage{Publishes: []driver.Address{messages[0].To}})
	}
	o.transactionless.Publish(ctx, batch)
}

func (o operated) Vet(ctx context.Context, msg *driver.Outgoing) error {
	o.provide(ctx, driver.Usage{Publishes: []driver.Address{msg.To}})
	return o.transactionless.Vet(ctx, msg)
}

// Stats must not ask too soon: the proxy remembers for 20 s that a topic is missing.
func (o operated) Stats(ctx context.Context, group driver.Address) (driver.Stats, error) {
	o.provide(ctx, driver.Usage{Publishes: []driver.Address{{Topic: group.Topic}}})
	return o.transactionless.Stats(ctx, group)
}

func (o operated) Declare(ctx context.Context, group driver.Address) error {
	o.provide(ctx, driver.Usage{Receives: []driver.Intake{{Address: group}}})
	return o.transactionless.Declare(ctx, group)
}

// DeclareAt moves a new group there, as provisioning has given it a start already.
func (o operated) DeclareAt(ctx context.Context, group driver.Address, start time.Time) error {
	if _, again := made.LoadOrStore(fmt.Sprint(o.admin.Hosts, group), true); again {
		return o.transactionless.DeclareAt(ctx, group, start)
	}
	if err := o.Declare(ctx, group); err != nil {
		return err
	}
	return o.Seek(ctx, group, start)
}

func (o operated) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	o.provide(ctx, driver.Usage{Receives: []driver.Intake{intake}})
	return o.transactionless.Receive(ctx, intake, inbox)
}

func TestProxyConformance(t *testing.T) {
	needProxy(t)
	start := func(t *testing.T) (string, mqtest.Server) {
		cluster := testbroker.StartRocket(t, testbroker.RocketOptions{Version: "5.5.1", Brokers: []testbroker.BrokerOptions{
			{NoAutoCreate: true, Properties: []string{"enableMixedMessageType=true"}},
		}})
		return cluster.StartProxy(t).URL + "?admin=" + cluster.NameServers[0].Addr, cluster.Brokers[0]
	}
	// The suite runs this test again in child processes, which share its proxy.
	const variable = "MQ_TEST_ROCKET_PROXY"
	if os.Getenv(variable) == "" {
		url, _ := start(t)
		t.Setenv(variable, url)
	}
	url := os.Getenv(variable)
	proxy, _, _ := strings.Cut(url, "?")
	mqtest.Run(t, mqtest.Broker{
		Driver: operatedDriver{}, URL: url, MessageTimeout: 2 * time.Second, CountsRedeliveries: true, StartServer: start,
		PublishPlain: newStock(t, proxy).sendBody, Limits: mqtest.Limits{Takeover: silentTakeover},
	})
}

func TestProxy(t *testing.T) {
	needProxy(t)
	t.Parallel()
	cluster := testbroker.StartRocket(t, testbroker.RocketOptions{Version: "5.5.1", Brokers: []testbroker.BrokerOptions{{NoAutoCreate: true}}})
	url := cluster.StartProxy(t).URL
	t.Run("SingleTypes", func(t *testing.T) { proxyWithSingleTypes(t, cluster, url) })
	cluster.AddBroker(t, testbroker.BrokerOptions{})
	t.Run("KeepsKeysInAnOutage", func(t *testing.T) { proxyKeepsKeysInAnOutage(t, cluster, url) })
}

func proxyWithSingleTypes(t *testing.T, cluster *testbroker.RocketCluster, url string) {
	admin := openDriver(t, testConfig(t, cluster.URL))
	s := firstSession(t, admin)
	provision := func(t *testing.T, kind messageType) (topic string) {
		topic = unique("typed")
		must(t, admin.Provision(t.Context(), subscription(topic, "g")))
		_, err := s.Call(t.Context(), admin.topicFor(driver.Address{Topic: topic}).createRequest(kind))
		must(t, err)
		return topic
	}
	must(t, open(t, cluster.URL).Provision(t.Context(), mq.Needs{ProducerGroups: []string{"shop", "refused"}}))
	t.Run("ACrashRepeatsOnlyWhatIsUnfinished", func(t *testing.T) { crashRepeatsOnlyWhatIsUnfinished(t, cluster.URL, url) })
	c := open(t, url)
	must(t, c.Ping(t.Context())) // before it knows any broker
	refused, err := c.TxProducer(t.Context(), "refused", alwaysCommit)
	must(t, err)

	for _, kind := range []messageType{typeNormal, typeFIFO} {
		t.Run(string(kind), func(t *testing.T) {
			topic := provision(t, kind)
			retriesAndDeadLetters(t, c, topic, "g")
			got := subscribe(t, c, topic, "g", nil)
			_, err := c.Publish(t.Context(), topic, mq.Message{Body: []byte("delayed"), Delay: time.Second})
			wantError(t, err, driver.ErrUnsupported, string(kind), "MIXED")
			_, err = refused.Prepare(t.Context(), topic, mq.Message{Body: []byte("prepared"), Delay: time.Hour})
			wantError(t, err, driver.ErrUnsupported, string(kind), "MIXED")
			publish(t, c, topic, text("last"))
			if got.await(t, "last"); got.distinct() != 1 {
				t.Error("something that was refused has been delivered")
			}
			transactionsResolve(t, c, topic, "shop", got)
		})
	}
	t.Run("DELAY", func(t *testing.T) {
		topic := provision(t, typeDelay)
		retriesAndDeadLetters(t, c, topic, "g")
		delaysAreKept(t, c, topic, subscribe(t, c, topic, "g", nil), 0, 700*time.Millisecond)
	})
	t.Run("TRANSACTION", func(t *testing.T) {
		topic := provision(t, "TRANSACTION")
		_, err := c.Publish(t.Context(), topic, text("m"))
		wantError(t, err, driver.ErrUnsupported, "TRANSACTION", "MIXED")
		_, err = refused.Prepare(t.Context(), topic, text("m"))
		wantError(t, err, driver.ErrUnsupported, "TRANSACTION", "MIXED")
	})
	t.Run("MissingTopic", func(t *testing.T) {
		_, err := c.Subscribe(t.Context(), "absent", "g", mq.HandlerFunc(ignore))
		wantError(t, err, driver.ErrDenied, `"absent"`)
	})
	t.Run("Operating", func(t *testing.T) {
		topic := provision(t, typeNormal)
		publish(t, c, topic, numbered("m", 3)...)
		if n, err := c.Purge(t.Context(), topic, "g"); n != 3 || err != nil {
			t.Errorf("Purge returned %d and %v, want 3", n, err)
		}
		_, err := c.Topics(t.Context())
		wantError(t, err, driver.ErrUnsupported, "name servers")
		wantError(t, c.DeleteGroup(t.Context(), topic, "g"), driver.ErrUnsupported, "name servers")
	})
	t.Run("CopiesKeepAShardingKey", func(t *testing.T) {
		topic := provision(t, typeFIFO)
		got := subscribe(t, c, topic, "g", failsOnce, mq.WithRetryDelay(func(int) time.Duration { return 0 }))
		to, err := admin.resolve(t.Context(), driver.Address{Topic: topic})
		must(t, err)
		must(t, to.sendOne(t.Context(), to.route.targets[0], envelope{body: []byte("m"), properties: remoting.AppendProperty(nil, propertyFIFO, "order-1")}))
		awaitRetries(t, got, []mq.Message{text("m")})
		if key := got.of("m")[1].Key; key != "order-1" {
			t.Errorf("the retry has the key %q", key)
		}
	})
	// This is why the driver is no Transactor through the proxy.
	t.Run("ConfirmsACommitOfNothing", func(t *testing.T) {
		topic := provision(t, "TRANSACTION")
		commit := func(c *conn) error {
			r, err := c.topicFor(driver.Address{Topic: topic}).find(t.Context())
			must(t, err)
			return (&half{broker: r.targets[0].broker, topic: topic, group: "shop", id: "never-prepared", logOffset: 1 << 50}).Commit(t.Context())
		}
		if direct, proxied := commit(admin), commit(openDriver(t, testConfig(t, url))); !remoting.Refused(direct, remoting.SystemError) || proxied != nil {
			t.Errorf("the broker said %v, and the proxy %v", direct, proxied)
		}
	})
}

func proxyKeepsKeysInAnOutage(t *testing.T, cluster *testbroker.RocketCluster, url string) {
	c := changing{RocketCluster: cluster, admin: openDriver(t, testConfig(t, cluster.URL))}
	made, existing, byHand := &keyTrail{topic: "made"}, &keyTrail{topic: "existing"}, &keyTrail{topic: "by-hand"}
	for _, b := range cluster.Brokers {
		s, err := c.admin.brokers[b.Name].session(t.Context())
		must(t, err)
		_, err = s.Call(t.Context(), c.admin.topicFor(driver.Address{Topic: existing.topic}).createRequest(typeFIFO))
		must(t, err)
		_, err = s.Call(t.Context(), c.admin.topicFor(driver.Address{Topic: byHand.topic}).createRequest(typeNormal))
		must(t, err)
	}
	c.awaitBrokers(t, byHand.topic, 2)
	c.awaitBrokers(t, existing.topic, 2)
	must(t, open(t, cluster.URL).Provision(t.Context(), mq.Needs{Publish: []string{made.topic, existing.topic}}))
	eventually(t, "the name server has the stamps", func() bool {
		shares, err := c.admin.listShares(t.Context(), existing.topic)
		return err == nil && shares["b0"].stamp.total > 0 && shares["b1"].stamp.total > 0
	})

	early := openDriver(t, testConfig(t, url))
	eventually(t, "a client of the proxy has met the topic", func() bool {
		r, _ := early.topicFor(driver.Address{Topic: byHand.topic}).lookUp(t.Context())
		return r != nil && len(r.homes) == 2*defaultQueues
	})

	must(t, cluster.Brokers[0].Kill())
	proxied := openDriver(t, testConfig(t, url))
	for _, keys := range []*keyTrail{made, existing, byHand} {
		eventually(t, "the proxy drops the broker", func() bool {
			shares, err := proxied.listShares(t.Context(), keys.topic)
			return err == nil && len(shares) == 1
		})
		keys.send(t, proxied, "b1")
		keys.check(t, c.admin)
	}
	if to, err := proxied.resolve(t.Context(), driver.Address{Topic: existing.topic}); err != nil || to.allowed != typeFIFO {
		t.Errorf("stamping has changed the topic's type: %+v, %v", to, err)
	}
}
