package rocket

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/rocket/internal/remoting"
)

func outgoing(topic, key string, body []byte) *driver.Outgoing {
	return &driver.Outgoing{To: driver.Address{Topic: topic}, Message: driver.Message{ID: unique("id"), Key: key, Body: body}}
}

func TestKeysKeepTheirOrderInABatch(t *testing.T) {
	t.Parallel()
	c, topic := openDriver(t, testConfig(t, testbroker.URL(t, testbroker.Rocket))), unique("ordered")
	var batch []*driver.Outgoing
	for i := range 3000 {
		padding := 1000
		if i%50 == 49 { // too large to share a request
			padding = largeBody
		}
		batch = append(batch, outgoing(topic, strconv.Itoa(i%3), fmt.Appendf(nil, "%05d%*s", i, padding, "")))
	}
	_, err := c.resolve(t.Context(), batch[0].To)
	must(t, err)
	for unsent := slices.Clone(batch); len(unsent) > 0; { // a busy broker refuses some
		c.Publish(t.Context(), unsent)
		unsent = slices.DeleteFunc(unsent, func(m *driver.Outgoing) bool { return m.Err == nil })
		for _, m := range unsent {
			wantError(t, m.Err, driver.ErrUnavailable)
			m.Err = nil
		}
	}
	eventually(t, "every message is found", func() bool {
		found, last := 0, map[string]string{}
		visitRecords(t.Context(), t, c, topic, func(_ string, _ int, m driver.Delivery) {
			if found++; string(m.Body[:5]) <= last[m.Key] {
				t.Fatalf("%s is stored after %s", m.Body[:5], last[m.Key])
			}
			last[m.Key] = string(m.Body[:5])
		})
		return found == len(batch)
	})
}

func TestNothingPassesAFailedMessageOfItsKey(t *testing.T) {
	large := strings.Repeat(" ", largeBody)
	for name, c := range map[string]struct {
		status  remoting.Status
		padding string
		stored  string // of a1, a2 which is refused, b1, a3 and b2, all in one queue
	}{
		"busy":                   {remoting.SystemBusy, large, "a1"},
		"unknown":                {remoting.SystemError, large, "a1"},
		"illegal":                {remoting.MessageIllegal, large, "a1 b1 b2"},
		"illegal within a batch": {remoting.MessageIllegal, "", "a1 b1 b2"},
		"unreplicated":           {11, large, "a1 b1 a3 b2"},
	} {
		t.Run(name, func(t *testing.T) {
			var mu sync.Mutex
			var stored []string
			store := func(request *remoting.Command) []byte {
				if bytes.Contains(request.Body, []byte("<a2>")) {
					return replying(remoting.Command{Code: int(c.status)})(request)
				}
				mu.Lock()
				defer mu.Unlock()
				stored = append(stored, string(request.Body[1:3]))
				return replying(remoting.Command{})(request)
			}
			var batch []*driver.Outgoing
			for _, name := range []string{"a1", "a2", "b1", "a3", "b2"} {
				batch = append(batch, outgoing("t", name[:1], []byte("<"+name+">"+c.padding)))
			}
			openDriver(t, testConfig(t, fake(t, map[remoting.Code]answer{remoting.Send: store, remoting.SendBatch: store}))).Publish(t.Context(), batch)
			mu.Lock()
			defer mu.Unlock()
			if got := strings.Join(stored, " "); got != c.stored {
				t.Fatalf("the broker stored %s, want %s", got, c.stored)
			}
			for _, m := range batch[2:] {
				if slices.Contains(stored, string(m.Body[1:3])) {
					must(t, m.Err)
				} else {
					wantError(t, m.Err, driver.ErrUnavailable)
				}
			}
		})
	}
}

func TestSalvage(t *testing.T) {
	t.Parallel()
	c := openDriver(t, testConfig(t, testbroker.URL(t, testbroker.Rocket)))
	limit := firstSession(t, c).maxSize
	noise := make([]byte, limit-1024)
	_, _ = rand.Read(noise)
	for name, m := range map[string]struct {
		body      []byte
		keepsRest bool
	}{"one that came compressed": {make([]byte, limit+limit/4), true}, "one that barely fitted": {noise, false}} {
		t.Run(name, func(t *testing.T) {
			out := outgoing(unique("salvaged"), "key", m.body)
			out.Headers = map[string]string{}
			for len(out.Headers) < 1500 { // more than properties hold
				out.Headers[rand.Text()] = rand.Text()
			}
			_, err := c.resolve(t.Context(), out.To)
			must(t, err)
			c.Publish(t.Context(), []*driver.Outgoing{out})
			wantError(t, out.Err, driver.ErrTooLarge)

			out.Err, out.Salvage = nil, true
			c.Publish(t.Context(), []*driver.Outgoing{out})
			must(t, out.Err)
			got := subscribe(t, open(t, testbroker.URL(t, testbroker.Rocket)), out.To.Topic, "g", nil).await(t, string(m.body))
			if got.ID != out.ID || got.Key != out.Key || (len(got.Headers) == len(out.Headers)) != m.keepsRest {
				t.Errorf("it has ID %q, key %q and %d headers", got.ID, got.Key, len(got.Headers))
			}
		})
	}
}

func TestIPv6WithoutBrackets(t *testing.T) {
	broker := strings.TrimPrefix(fake(t, nil), "rocketmq://")
	cfg := testConfig(t, fake(t, map[remoting.Code]answer{remoting.GetCluster: replying(remoting.Command{
		Body: []byte(`{"brokerAddrTable":{"b":{"brokerName":"b","brokerAddrs":{0:"0:0:0:0:0:0:0:1:10911"}}}}`),
	})}))
	cfg.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if addr == "[0:0:0:0:0:0:0:1]:10911" {
			addr = broker
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
	must(t, openDriver(t, cfg).Ping(t.Context()))
}

func TestProvisionFixesOnlyOrder(t *testing.T) {
	t.Parallel()
	c, topic := open(t, testbroker.URL(t, testbroker.Rocket)), unique("modes")
	ordered := []mq.SubscribeOption{mq.WithOrdering()}
	needs := mq.Needs{Subscribe: []mq.SubscriptionNeeds{{Topic: topic, Group: "sorted", Options: ordered}, {Topic: topic, Group: "open"}}}
	must(t, errors.Join(c.Provision(t.Context(), needs), c.Provision(t.Context(), needs)))
	_, err := c.Subscribe(t.Context(), topic, "sorted", mq.HandlerFunc(ignore))
	wantError(t, err, driver.ErrInvalid, "with ordering")
	subscribe(t, c, topic, "open", nil, ordered...)
}
