package rocket

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

// stockMessage is a line to or from the command in internal/stock.
type stockMessage struct {
	ID              string
	Queue           int
	Flag            int32
	Compressed, Ask bool
	Properties      map[string]string
	Body            []byte
}

// stock runs Apache's own client against one name server.
type stock struct {
	program   func() (string, error)
	server    string
	namespace string
}

// newStock does nothing costly until the client is first used.
func newStock(t *testing.T, url string) stock {
	home := sync.OnceValue(t.TempDir)
	server, _, _ := strings.Cut(strings.TrimPrefix(url, "rocketmq://"), ",")
	return stock{server: server, program: sync.OnceValues(func() (string, error) {
		program := filepath.Join(home(), "stock")
		if out, err := exec.Command("go", "build", "-buildvcs=false", "-o", program, "./internal/stock").CombinedOutput(); err != nil {
			return "", fmt.Errorf("building the stock client: %w: %s", err, out)
		}
		return program, nil
	})}
}

func (s stock) command(ctx context.Context, args ...string) (*exec.Cmd, error) {
	program, err := s.program()
	cmd := exec.CommandContext(ctx, program, append([]string{s.server, s.namespace}, args...)...)
	cmd.Dir = filepath.Dir(program)
	cmd.Env, cmd.Stderr = []string{"HOME=" + cmd.Dir}, os.Stderr
	return cmd, err
}

func (s stock) send(ctx context.Context, topic string, msgs ...stockMessage) error {
	_, err := s.ask(ctx, topic, msgs...)
	return err
}

// ask returns the replies to those of the messages that ask for one.
func (s stock) ask(ctx context.Context, topic string, msgs ...stockMessage) ([]byte, error) {
	var in bytes.Buffer
	for _, m := range msgs {
		in.Write(mustJSON(m))
	}
	cmd, err := s.command(ctx, topic)
	if err != nil {
		return nil, err
	}
	cmd.Stdin = &in
	return cmd.Output()
}

func (s stock) sendBody(ctx context.Context, topic string, body []byte) error {
	return s.send(ctx, topic, stockMessage{Body: body})
}

// receive runs a push consumer until it has had n messages, and returns them by body.
// It stops the consumer once drained says so.
func (s stock) receive(t *testing.T, topic, group string, n int, drained func() bool) map[string]stockMessage {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*longWait)
	defer cancel()
	cmd, err := s.command(ctx, topic, group)
	must(t, err)
	in, err := cmd.StdinPipe()
	must(t, err)
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	got := map[string]stockMessage{}
	for lines := json.NewDecoder(out); len(got) < n; {
		var m stockMessage
		must(t, lines.Decode(&m))
		got[string(m.Body)] = m
	}
	eventually(t, "the stock consumer has stored its offsets", drained)
	must(t, in.Close())
	must(t, cmd.Wait())
	return got
}

func TestStockClient(t *testing.T) {
	t.Parallel()
	url := testbroker.URL(t, testbroker.Rocket)
	base := newStock(t, url)
	for _, namespace := range []string{"", "team-a"} {
		client, query := base, ""
		if client.namespace = namespace; namespace != "" {
			query = "?namespace=" + namespace
		}
		t.Run("FromStock/namespace="+namespace, func(t *testing.T) {
			t.Parallel()
			fromStock(t, client, open(t, url+query))
		})
		t.Run("ToStock/namespace="+namespace, func(t *testing.T) {
			t.Parallel()
			toStock(t, client, open(t, url+query), openDriver(t, withParam(testConfig(t, url), "namespace", namespace)))
		})
	}
	for name, test := range map[string]func(*testing.T, stock, string){
		"OrderIsKept": stockOrderIsKept, "CopiesStayTheirs": copiesStayTheirs, "RequestsAreAnswered": stockRequestsAreAnswered, "Aliases": aliasesReachWhatExists,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, base, url)
		})
	}
	t.Run("NamespacesAreApart", func(t *testing.T) {
		t.Parallel()
		topic, ours, theirs := unique("apart"), open(t, url+"?namespace=a"), open(t, url+"?namespace=b")
		got, other := subscribe(t, ours, topic, "g", nil), subscribe(t, theirs, topic, "g", nil)
		publish(t, theirs, topic, text("theirs"))
		other.await(t, "theirs")
		publish(t, ours, topic, text("ours"))
		if got.await(t, "ours"); got.distinct() != 1 {
			t.Error("a message crossed from another namespace")
		}
	})
}

func withParam(cfg driver.Config, key, value string) driver.Config {
	cfg.Params = driver.Params{key: driver.NewSecret(value)}
	return cfg
}

func fromStock(t *testing.T, client stock, c *mq.Client) {
	topic, large := unique("from-stock"), strings.Repeat("the stock client compresses this ", 1000)
	got := subscribe(t, c, topic, "g", func(d *mq.Delivery) error {
		if d.Attempts == 1 {
			return mq.RetryAfter(time.Millisecond, os.ErrInvalid)
		}
		return nil
	})
	must(t, client.send(t.Context(), topic,
		stockMessage{Body: []byte("small"), Properties: map[string]string{"KEYS": "k1 k2", "TAGS": "paid", "region": "eu"}},
		stockMessage{Body: []byte(large)},
		stockMessage{Body: []byte("damaged"), Properties: map[string]string{propertyMeta: "1,x,,-,f", propertyPacked: "!"}}))
	for _, body := range []string{"small", large, "damaged"} {
		eventually(t, "each has been retried", func() bool { return len(got.of(body)) == 2 })
		if tries := got.of(body); tries[0].ID == "" || tries[1].ID != tries[0].ID {
			t.Errorf("IDs %q and %q, want the stock client's twice", tries[0].ID, tries[1].ID)
		}
	}
	for _, m := range got.of("small") {
		if m.Key != "k1 k2" || m.Tag != "paid" || !maps.Equal(m.Headers, map[string]string{"region": "eu"}) {
			t.Errorf("got %+v", m)
		}
	}
}

// toStock ends by taking the stock consumer's group over.
func toStock(t *testing.T, client stock, c *mq.Client, inspector *conn) {
	topic := unique("to-stock")
	order := mq.Message{ID: "order-1", Key: "customer-7", Tag: "paid", Headers: map[string]string{"region": "eu"}, Body: []byte("order")}
	before := append(numbered("before", 20), order, mq.Message{Body: []byte("late"), Delay: 100 * time.Millisecond})
	publish(t, c, topic, before...)
	must(t, client.send(t.Context(), topic, stockMessage{Body: []byte("same key"), Properties: map[string]string{"SHARDING_KEY": order.Key}}))

	group := unique("g")
	got := client.receive(t, topic, group, len(before)+1, func() bool {
		return storedOffsets(t, inspector, driver.Address{Topic: topic, Group: group}) == len(before)+1
	})
	m := got["order"]
	if m.ID != order.ID || m.Properties["KEYS"] != order.Key || m.Properties["TAGS"] != order.Tag || m.Properties["region"] != "eu" {
		t.Errorf("the stock consumer got %+v", m)
	}
	if theirs := got["same key"].Queue; m.Queue != theirs {
		t.Errorf("the key went to queue %d, and with the stock client's hash to %d", m.Queue, theirs)
	}

	between := numbered("between", 200)
	publish(t, c, topic, between...)
	ours := subscribe(t, c, topic, group, nil)
	if ours.awaitAll(t, between); ours.distinct() != len(between) {
		t.Errorf("%d messages after the switch, want the %d that the stock consumer had not seen", ours.distinct(), len(between))
	}
}

// storedOffsets is how many messages of the topic lie behind the group.
func storedOffsets(t *testing.T, c *conn, address driver.Address) (sum int) {
	g := c.groupAt(address)
	must(t, g.topic.visit(t.Context(), func(s *session, queues int) error {
		offsets, err := g.offsetsOn(t.Context(), s, g.topic.name, queues)
		for _, offset := range offsets {
			sum += int(max(offset, 0))
		}
		return err
	}))
	return sum
}
