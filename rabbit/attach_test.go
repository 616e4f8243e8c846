package rabbit_test

import (
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/mq/mq"
)

// peer is testdata/amqplib/peer.js.
type peer struct {
	t        *testing.T
	commands *json.Encoder
	answers  chan peerMessage
}

type peerCommand struct {
	Do       string `json:"do"`
	Exchange string `json:"exchange"`
	Key      string `json:"key"`
	Queue    string `json:"queue"`
	JSON     order  `json:"json"`
}

type peerMessage struct {
	Key, MessageID, Type, ContentType string
	Timestamp                         int64
	Headers                           struct{ Region string }
	JSON                              order
}

type order struct {
	Number int `json:"number"`
}

func startPeer(t *testing.T, url, name string) *peer {
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS("testdata/amqplib")))
	install := exec.CommandContext(t.Context(), "npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline")
	install.Dir = dir
	if output, err := install.CombinedOutput(); err != nil {
		t.Fatalf("npm install: %v\n%s", err, output)
	}

	node := exec.CommandContext(t.Context(), "node", "peer.js", name)
	node.Dir, node.Env, node.Stderr = dir, append(os.Environ(), "AMQP_URL="+url), t.Output()
	stdin, err := node.StdinPipe()
	must(t, err)
	stdout, err := node.StdoutPipe()
	must(t, err)
	must(t, node.Start())
	t.Cleanup(func() { _ = node.Wait() })

	p := &peer{t, json.NewEncoder(stdin), make(chan peerMessage, 1)}
	go func() {
		for answers := json.NewDecoder(stdout); ; {
			var answer peerMessage
			if answers.Decode(&answer) != nil {
				return
			}
			p.answers <- answer
		}
	}()
	return p
}

func (p *peer) do(command peerCommand) peerMessage {
	p.t.Helper()
	must(p.t, p.commands.Encode(command))
	return next(p.t, p.answers)
}

// expectFromUs publishes at once and with a delay, and has the peer read both.
func (p *peer) expectFromUs(c *mq.Client, topic, queue string) {
	p.t.Helper()
	for _, delay := range []time.Duration{0, 300 * time.Millisecond} {
		sent := time.Now()
		publish(p.t, c, topic, mq.Message{ID: "id", Tag: "tag", Headers: map[string]string{"region": "eu"}, Body: []byte(`{"number":7}`), Delay: delay})
		got := p.do(peerCommand{Do: "read", Queue: queue})
		want := peerMessage{Key: topic, MessageID: "id", Type: "tag", ContentType: "application/json", Timestamp: got.Timestamp, JSON: order{7}}
		want.Headers.Region = "eu"
		if took := time.Since(sent); got != want || got.Timestamp < sent.Unix() || took < delay {
			p.t.Errorf("delayed by %v, amqplib read %+v after %v; want %+v", delay, got, took, want)
		}
	}
}

func expectFromPeer(t *testing.T, attempts <-chan *mq.Delivery, routingKey string) {
	t.Helper()
	want := map[string]string{"content-type": "application/json", "retries": "2", "urgent": "true", "path": `["a",1.5]`}
	if routingKey != "" {
		want["routing-key"] = routingKey
	}
	for attempt := 1; attempt <= 2; attempt++ {
		d := next(t, attempts)
		if string(d.Body) != `{"number":8}` || d.Attempts != attempt || !maps.Equal(d.Headers, want) || time.Since(d.Timestamp).Abs() > time.Hour {
			t.Errorf("got %s with %q as attempt %d, sent at %v", d.Body, d.Headers, d.Attempts, d.Timestamp)
		}
	}
}

func TestAmqplib(t *testing.T) {
	url, name := sharedURL(t), uniqueName()
	node := startPeer(t, url, name)
	node.do(peerCommand{Do: "declare"})
	asJSON := mq.WithParam("content_type", "application/json")

	c := open(t, url, asJSON, mq.WithParam("queues", name))
	node.expectFromUs(c, name, name)
	attempts := subscribe(t, c, name, "g", failOnce)
	node.do(peerCommand{Do: "send", Key: name, JSON: order{8}})
	expectFromPeer(t, attempts, "")

	c = open(t, url, asJSON, mq.WithParam("exchange", name+".events"), mq.WithParam("bindings", "users:user.*"))
	node.expectFromUs(c, "order.paid", name+".audit")
	attempts = subscribe(t, c, "users", "g", failOnce)
	node.do(peerCommand{Do: "send", Exchange: name + ".events", Key: "invoice.sent"})
	node.do(peerCommand{Do: "send", Exchange: name + ".events", Key: "user.created", JSON: order{8}})
	expectFromPeer(t, attempts, "user.created")
	_, err := c.Publish(t.Context(), "nobody.listens", mq.Message{})
	expectError(t, err, mq.ErrRejected, "nobody.listens")

	node.do(peerCommand{Do: "declare"})
}

func TestAttachingCreatesNothingOfTheirs(t *testing.T) {
	url, name := sharedURL(t), uniqueName()
	c := open(t, url, mq.WithParam("queues", "jobs:"+name), mq.WithParam("exchange", name))
	for _, topic := range []string{"jobs", "events"} {
		_, err := c.Publish(t.Context(), topic, mq.Message{})
		expectError(t, err, mq.ErrInvalid, name)
		expectError(t, c.EnsureGroup(t.Context(), topic, "g"), mq.ErrInvalid, name)
	}
	for _, mode := range []mq.SubscribeOption{mq.WithOrdering(), mq.WithBroadcast()} {
		_, err := c.Subscribe(t.Context(), "jobs", "g", mq.HandlerFunc(nop), mode)
		expectError(t, err, mq.ErrUnsupported, "existing queue")
	}
}
