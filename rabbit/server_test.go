package rabbit_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

const sizeLimit = 100_000

// server is a broker that the tests may administer.
type server struct {
	*testbroker.RabbitNode
	ca *testbroker.CA
}

func TestPrivateServer(t *testing.T) {
	t.Parallel()
	ca := testbroker.NewCA(t)
	s := server{ca: ca, RabbitNode: testbroker.StartRabbit(t, testbroker.RabbitOptions{
		TLS: ca, ClientCerts: true, Management: true, Plugins: []string{"rabbitmq_auth_backend_oauth2"},
		Config: []string{fmt.Sprint("max_message_size = ", sizeLimit), "auth_backends.1 = internal", "auth_backends.2 = rabbit_auth_backend_oauth2"},
	})}
	// Not every version has keys for these.
	s.ctl(t, "eval", fmt.Sprintf(`application:set_env(rabbit, consumer_max_per_channel, 10),
		application:set_env(rabbitmq_auth_backend_oauth2, resource_server_id, <<"mq">>),
		application:set_env(rabbitmq_auth_backend_oauth2, key_config, [{signing_keys,
			#{<<"test">> => {map, #{<<"kty">> => <<"oct">>, <<"alg">> => <<"HS256">>, <<"k">> => <<%q>>}}}}]).`,
		base64.RawURLEncoding.EncodeToString([]byte(tokenKey))))
	t.Run("Together", func(t *testing.T) {
		for name, test := range map[string]func(*testing.T){
			"Logins": s.logins, "TLS": s.tls, "SizeLimit": s.sizeLimit, "NoConfigurePermission": s.restrictedUser,
			"Strays": s.strays, "DeletedRung": s.deletedRung, "PrivateQueuesGo": s.privateQueuesGo,
			"QueueLimit": s.queueLimit, "ConsumerLimit": s.consumerLimit, "BlankCounts": s.blankCounts, "Management": s.management,
			"RotatedPassword": s.rotatedPassword, "RenewedCertificate": s.renewedCertificate, "ExpiringToken": s.expiringToken,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				test(t)
			})
		}
	})
	t.Run("MemoryAlarm", s.memoryAlarm)
	t.Run("BroadcastEndsWithTheBroker", s.broadcastEndsWithTheBroker)
	t.Run("DeadLetteringCrashed", s.deadLetteringCrashed)
}

func (s server) ctl(t *testing.T, args ...string) string {
	t.Helper()
	output, err := s.Ctl(t.Context(), args...)
	must(t, err)
	return output
}

// put writes to the management plugin, which takes far less time than rabbitmqctl.
func (s server) put(t *testing.T, path, body string) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPut, "http://"+s.ManagementAddr+"/api/"+path, strings.NewReader(body))
	must(t, err)
	request.SetBasicAuth(testbroker.User, testbroker.Password)
	request.Header.Set("Content-Type", "application/json")
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	must(t, err)
	if must(t, response.Body.Close()); response.StatusCode >= http.StatusMultipleChoices {
		t.Fatalf("PUT %s: %s", path, response.Status)
	}
}

func (s server) permit(t *testing.T, vhost, user, configure, write, read string) {
	t.Helper()
	s.put(t, "permissions/"+escapeVhost(vhost)+"/"+user, fmt.Sprintf(`{"configure": %q, "write": %q, "read": %q}`, configure, write, read))
}

func escapeVhost(name string) string { return strings.ReplaceAll(name, "/", "%2F") }

// vhost returns a new virtual host, and the administrator's URL for it.
func (s server) vhost(t *testing.T) (name, url string) {
	name = uniqueName() + "/eu"
	s.put(t, "vhosts/"+escapeVhost(name), "{}")
	s.permit(t, name, testbroker.User, ".*", ".*", ".*")
	return name, s.URL + escapeVhost(name)
}

func expectRefusal(t *testing.T, url string, want error, mentions string, opts ...mq.Option) {
	t.Helper()
	_, err := mq.Open(t.Context(), url, opts...)
	expectError(t, err, want, mentions)
}

func roundTrip(t *testing.T, c *mq.Client) {
	t.Helper()
	topic := uniqueName()
	attempts := subscribe(t, c, topic, "g", nil)
	publish(t, c, topic, mq.Message{ID: "there and back", Body: make([]byte, sizeLimit/2)})
	expectIDs(t, attempts, "there and back")
}

func (s server) logins(t *testing.T) {
	expectRefusal(t, s.URL, mq.ErrDenied, "ACCESS_REFUSED", mq.WithCredentials(testbroker.User, "wrong"))
	expectRefusal(t, s.URL+"nowhere", mq.ErrDenied, "virtual host")

	// A connection that breaks while logging in says nothing about the password.
	expectRefusal(t, s.URL, mq.ErrUnavailable, s.Addr, mq.WithDialer(func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return cutAtLogin{conn}, err
	}))
}

type cutAtLogin struct{ net.Conn }

func (c cutAtLogin) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte(testbroker.Password)) {
		return len(p), c.Close()
	}
	return c.Conn.Write(p)
}

func (s server) tls(t *testing.T) {
	anonymous := "amqps://" + s.TLSAddr
	roundTrip(t, open(t, s.TLSURL, mq.WithTLS(s.ca.MutualConfig())))
	roundTrip(t, open(t, fmt.Sprintf("%s?tls_ca=%s&tls_cert=%s&tls_key=%s", anonymous, s.ca.File, s.ca.Client.CertFile, s.ca.Client.KeyFile)))
	must(t, open(t, "amqps://nobody@"+s.TLSAddr+"?auth_mechanism=EXTERNAL", mq.WithTLS(s.ca.MutualConfig())).Ping(t.Context()))

	unknownUser := s.ca.ClientConfig()
	unknownUser.Certificates = append(unknownUser.Certificates, s.ca.Issue(t, "nobody").TLS)
	expectRefusal(t, anonymous, mq.ErrDenied, "client certificate", mq.WithTLS(unknownUser))
	expectRefusal(t, s.TLSURL, mq.ErrUnavailable, "certificate", mq.WithTLS(testbroker.NewCA(t).MutualConfig()))
	expectRefusal(t, s.TLSURL, mq.ErrUnavailable, s.TLSAddr, mq.WithTLS(s.ca.ClientConfig()))
	expectRefusal(t, strings.Replace(s.TLSURL, "amqps", "amqp", 1), mq.ErrUnavailable, "amqps://")
}

// The broker closes a channel over a message that is too large.
func (s server) sizeLimit(t *testing.T) {
	c, topic := open(t, s.URL), uniqueName()
	must(t, c.EnsureGroup(t.Context(), topic, "g"))
	batch, _ := numbered(300)
	for i := range batch {
		if batch[i].Body = make([]byte, i%7*1000); i%100 == 50 {
			batch[i].Body = make([]byte, sizeLimit+1)
		}
	}
	_, err := c.PublishBatch(t.Context(), topic, batch)
	failures, ok := errors.AsType[*mq.BatchError](err)
	if !ok {
		t.Fatalf("got %v, want a BatchError", err)
	}
	for i, err := range failures.Errs {
		if i%100 == 50 {
			expectError(t, err, mq.ErrTooLarge, strconv.Itoa(sizeLimit))
		} else {
			must(t, err)
		}
	}
	if stored := dialStock(t, s.URL).ready(topic + ":g"); stored != len(batch)-3 {
		t.Errorf("%d messages were stored, want %d", stored, len(batch)-3)
	}
	if limit := open(t, s.URL+"?max_message_size="+strconv.Itoa(sizeLimit)).Capabilities().MaxMessageSize; limit > sizeLimit {
		t.Errorf("MaxMessageSize is %d in spite of the URL", limit)
	}
}

func (s server) restrictedUser(t *testing.T) {
	vhost, adminURL := s.vhost(t)
	operator := dialStock(t, adminURL)
	operator.declare("jobs", nil)
	must(t, operator.ExchangeDeclare("events", amqp.ExchangeTopic, true, false, false, false, nil))
	s.put(t, "users/app", `{"password": "p@ss/w#rd", "tags": ""}`)
	s.permit(t, vhost, "app", "^$", ".*", ".*")
	app := mq.WithCredentials("app", "p@ss/w#rd")
	jobs, events := mq.WithParam("queues", "jobs"), mq.WithParam("exchange", "events")

	// With nothing provisioned.
	c := open(t, adminURL, app, jobs)
	attempts := subscribe(t, c, "jobs", "g", nil)
	publish(t, c, "jobs", mq.Message{ID: "plain"})
	expectIDs(t, attempts, "plain")
	_, err := c.Publish(t.Context(), "jobs", mq.Message{Delay: time.Minute})
	expectError(t, err, mq.ErrDenied, "Provision")
	expectError(t, c.EnsureGroup(t.Context(), "orders", "g"), mq.ErrDenied, "Provision")
	must(t, c.Close())

	// With everything provisioned, and no permission but those of the plan.
	admin := open(t, adminURL, jobs)
	needs := mq.Needs{Publish: []string{"jobs", "orders"}, ProducerGroups: []string{"checkout"}, Subscribe: []mq.SubscriptionNeeds{
		{Topic: "jobs", Group: "g"},
		{Topic: "orders", Group: "shared"},
		{Topic: "orders", Group: "ordered", Options: []mq.SubscribeOption{mq.WithOrdering()}},
		{Topic: "orders", Group: "all", Options: []mq.SubscribeOption{mq.WithBroadcast()}},
	}}
	must(t, admin.Provision(t.Context(), needs))
	must(t, admin.EnsureGroup(t.Context(), "secrets", "g"))
	must(t, open(t, adminURL, events).Provision(t.Context(), mq.Needs{Subscribe: []mq.SubscriptionNeeds{{Topic: "user.created", Group: "g"}}}))
	c = open(t, adminURL, app, jobs)
	operator.sendKeyed("", "jobs", amqp.Publishing{MessageId: "urgent", Priority: 9}) // for which no rung is provisioned
	attempts = subscribe(t, c, "jobs", "g", failOnce)
	if next(t, attempts); next(t, attempts).Headers["priority"] != "9" {
		t.Error("the retry has lost its priority")
	}
	must(t, c.Close())
	c = open(t, adminURL, app, events)
	attempts = subscribe(t, c, "user.created", "g", failOnce)
	publish(t, c, "user.created", mq.Message{ID: "routed"})
	expectIDs(t, attempts, "routed", "routed")
	must(t, c.Close())

	needs.User = "app"
	plan, err := admin.Plan(t.Context(), needs)
	must(t, err)
	quoted := strings.Split(plan[len(plan)-1].Detail, "'")
	s.ctl(t, "set_permissions", "-p", quoted[1], "--", quoted[3], quoted[5], quoted[7], quoted[9])
	useEverything(t, open(t, adminURL, app, jobs))
	if stored := operator.ready("secrets:g"); stored != 0 {
		t.Errorf("%d messages were stored without permission", stored)
	}
}

func useEverything(t *testing.T, c *mq.Client) {
	dead := subscribe(t, c, mq.DeadLetterTopic("jobs", "g"), "readers", nil)
	subscribe(t, c, "jobs", "g", func(*mq.Delivery) error { return mq.RetryAfter(time.Second, errDeclined) }, mq.WithMaxAttempts(2))
	publish(t, c, "jobs", mq.Message{ID: "doomed", Delay: 100 * time.Millisecond})

	_, err := c.Subscribe(t.Context(), "orders", "shared", mq.HandlerFunc(nop), mq.WithOrdering())
	expectError(t, err, mq.ErrInvalid, "mode")
	_, err = c.Subscribe(t.Context(), "orders", "ordered", mq.HandlerFunc(nop))
	expectError(t, err, mq.ErrInvalid, "mode")
	groups := []<-chan *mq.Delivery{
		subscribe(t, c, "orders", "shared", nil),
		subscribe(t, c, "orders", "ordered", nil, mq.WithOrdering()),
		subscribe(t, c, "orders", "all", nil, mq.WithBroadcast()),
	}
	producer, err := c.TxProducer(t.Context(), "checkout", func(context.Context, *mq.Prepared) (mq.TxState, error) { return mq.TxUnknown, nil })
	must(t, err)
	_, err = producer.Send(t.Context(), "orders", mq.Message{ID: "paid"}, func(context.Context, string) error { return nil })
	must(t, err)

	// The broker closes a channel over a message that may not be written.
	var results []*mq.Confirmation
	for i := range 40 {
		results = append(results, c.PublishAsync(t.Context(), []string{"orders", "secrets"}[i%2], mq.Message{ID: "paid"}))
	}
	for i, result := range results {
		if err := result.Wait(t.Context()); i%2 == 1 {
			expectError(t, err, mq.ErrDenied, "secrets")
		} else {
			must(t, err)
		}
	}
	for _, attempts := range groups {
		expectIDs(t, attempts, slices.Repeat([]string{"paid"}, 21)...)
	}
	publish(t, c, "orders", mq.Message{ID: "last"})
	expectIDs(t, groups[1], "last")
	expectIDs(t, dead, "doomed")
}

// Thirty-two messages that have nowhere to go would stop their rung for everybody.
func (s server) strays(t *testing.T) {
	_, url := s.vhost(t)
	c, operator := open(t, url), dialStock(t, url)
	must(t, c.EnsureGroup(t.Context(), "queues-gone", "g"))
	must(t, c.EnsureGroup(t.Context(), "all-gone", "g"))
	healthy := subscribe(t, c, "healthy", "g", nil)

	delayed := slices.Repeat([]mq.Message{{ID: "delayed", Delay: 5 * time.Second}}, 40)
	publish(t, c, "queues-gone", delayed...)
	operator.delete("queues-gone:g", "mq/backlog/queues-gone")
	publish(t, c, "all-gone", delayed...)
	must(t, operator.ExchangeDelete("all-gone", false, false))
	publish(t, c, "healthy", delayed[0])

	expectIDs(t, healthy, "delayed")
	until(t, "the others are kept", func() bool { return operator.ready("mq/strays") == 2*len(delayed) })
	expectIDs(t, subscribe(t, open(t, url+"?queues=strays:mq/strays"), "strays", "g", nil), "delayed")
}

func (s server) deletedRung(t *testing.T) {
	_, url := s.vhost(t)
	c, operator := open(t, url), dialStock(t, url)
	attempts := subscribe(t, c, "orders", "g", nil)
	for _, delay := range []time.Duration{time.Hour, 365 * 24 * time.Hour, 300 * 24 * time.Hour} {
		publish(t, c, "orders", mq.Message{ID: "distant", Delay: delay})
	}
	publish(t, c, "orders", mq.Message{ID: "first", Delay: 2500 * time.Millisecond}, mq.Message{ID: "first", Delay: 2400 * time.Millisecond})
	expectIDs(t, attempts, "first", "first")

	for queue := range strings.FieldsSeq("2500ms 2s 400ms 375ms") {
		operator.delete("mq/delay1/" + queue)
	}
	due := time.Now().Add(2400 * time.Millisecond)
	publish(t, c, "orders", mq.Message{ID: "second", DeliverAt: due})
	if expectIDs(t, attempts, "second"); time.Now().Before(due) {
		t.Error("the message came early")
	}
}

func (s server) privateQueuesGo(t *testing.T) {
	topic := uniqueName()
	count := func() int { return strings.Count(s.ctl(t, "list_queues", "name"), "mq/private/"+topic) }
	c := open(t, s.URL)
	sub, err := c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(nop), mq.WithBroadcast())
	must(t, err)
	before := count()
	must(t, sub.Shutdown(t.Context()))
	if after := count(); before != 1 || after != 0 {
		t.Errorf("there were %d private queues and are %d, want 1 and 0", before, after)
	}
}

// logBuffer is a log that a test reads as it grows.
type logBuffer struct {
	sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) mentions(s string) bool {
	b.Lock()
	defer b.Unlock()
	return strings.Contains(b.text.String(), s)
}

func (s server) memoryAlarm(t *testing.T) {
	var log logBuffer
	var dials atomic.Int64
	c := open(t, s.URL, mq.WithLogger(slog.New(slog.NewTextHandler(&log, nil))), mq.WithWriteTimeout(3*time.Second),
		mq.WithDialer(func(ctx context.Context, network, address string) (net.Conn, error) {
			dials.Add(1)
			return new(net.Dialer).DialContext(ctx, network, address)
		}))
	backlog, blocked := uniqueName(), uniqueName()
	must(t, c.EnsureGroup(t.Context(), backlog, "g"))
	must(t, c.EnsureGroup(t.Context(), blocked, "g"))
	waiting, _ := numbered(500)
	publish(t, c, backlog, waiting...)

	s.ctl(t, "set_vm_memory_high_watermark", "0.0000001")
	var results []*mq.Confirmation
	until(t, "the alarm is logged", func() bool {
		results = append(results, c.PublishAsync(t.Context(), blocked, mq.Message{}))
		return log.mentions("has blocked publishing")
	})
	brief, cancel := context.WithTimeout(t.Context(), 7*time.Second) // past two write timeouts
	defer cancel()
	if _, err := c.Publish(brief, blocked, mq.Message{}); !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, mq.ErrUnconfirmed) {
		t.Errorf("got %v, want a deadline, with nothing stored", err)
	}

	attempts := subscribe(t, c, backlog, "g", nil)
	for range waiting {
		next(t, attempts)
	}
	leaving := open(t, s.URL)
	for range 200 { // more than the socket's buffers take
		leaving.PublishAsync(t.Context(), backlog, mq.Message{Body: make([]byte, sizeLimit/2)})
	}
	brief, cancel = context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if err := leaving.Shutdown(brief); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Shutdown returned %v during the alarm", err)
	}

	s.ctl(t, "set_vm_memory_high_watermark", "0.6")
	for _, result := range results {
		must(t, result.Wait(t.Context()))
	}
	if stored := dialStock(t, s.URL).ready(blocked + ":g"); stored != len(results) || dials.Load() != 2 {
		t.Errorf("%d messages were stored over %d connections, want %d over 2", stored, dials.Load(), len(results))
	}
}

// A node that stalls while it starts a rung loses this supervisor, and then
// drops every connection that declares one.
func (s server) deadLetteringCrashed(t *testing.T) {
	_, url := s.vhost(t)
	c, topic := open(t, url), uniqueName()
	finish := make(chan struct{})
	attempts := subscribe(t, c, topic, "g", func(*mq.Delivery) error { <-finish; return nil })
	publish(t, c, topic, mq.Message{ID: "in hand"})
	expectIDs(t, attempts, "in hand")

	s.ctl(t, "eval", "supervisor:terminate_child(rabbit_sup, rabbit_fifo_dlx_sup).")
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	_, err := c.Publish(ctx, topic, mq.Message{Delay: time.Hour})
	expectError(t, err, context.DeadlineExceeded, "")
	close(finish)
	publish(t, c, topic, mq.Message{ID: "next"})
	expectIDs(t, attempts, "next")
}
