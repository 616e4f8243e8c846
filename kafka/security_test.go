package kafka

import (
	"context"
	"crypto/pbkdf2"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"errors"
	"fmt"
	"hash"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

func security(t *testing.T) {
	if testing.Short() {
		t.Skip("starts a broker")
	}
	ca := testbroker.NewCA(t)
	cluster := testbroker.StartKafka(t, testbroker.KafkaOptions{TLS: ca, SASL: true})
	secure := func(user, password, query string) string {
		return fmt.Sprintf("kafka://%s:%s@%s?partitions=1&tls_ca=%s%s", user, password, cluster.TLSAddr, ca.File, query)
	}
	t.Run("Mechanisms", func(t *testing.T) { mechanisms(newRig(t, cluster.URL), secure) })
	t.Run("LockedDown", func(t *testing.T) { lockedDown(newRig(t, cluster.URL), secure) })
	t.Run("Stranger", func(t *testing.T) {
		_, err := mq.Open(t.Context(), "kafka://mq:"+testbroker.Password+"@"+cluster.TLSAddr+"?tls_ca="+testbroker.NewCA(t).File)
		if err == nil || !strings.Contains(err.Error(), "certificate") {
			t.Errorf("Open with another authority: %v", err)
		}
	})
}

func (r *rig) setSCRAM(mechanism int8, h func() hash.Hash) {
	const salt, iterations = "salt", 4096
	salted, err := pbkdf2.Key(h, testbroker.Password, []byte(salt), iterations, h().Size())
	r.must(err)
	ask := kmsg.AlterUserSCRAMCredentialsRequest{Upsertions: []kmsg.AlterUserSCRAMCredentialsRequestUpsertion{
		{Name: testbroker.User, Mechanism: mechanism, Iterations: iterations, Salt: []byte(salt), SaltedPassword: salted},
	}}
	answer, err := ask.RequestWith(r.ctx, plainClient(r.T, r.url))
	r.must(err)
	r.must(kerr.ErrorForCode(answer.Results[0].ErrorCode))
}

func unsignedToken(life time.Duration) string {
	encode, now := base64.RawURLEncoding.EncodeToString, time.Now()
	return encode([]byte(`{"alg":"none"}`)) + "." +
		encode(fmt.Appendf(nil, `{"sub":%q,"iat":%d,"exp":%d}`, testbroker.User, now.Add(-time.Hour).Unix(), now.Add(life).Unix())) + "."
}

func mechanisms(r *rig, secure func(user, password, query string) string) {
	r.setSCRAM(1, sha256.New)
	r.setSCRAM(2, sha512.New)
	for mechanism, passwords := range map[string][2]string{
		"plain": {testbroker.Password, "wrong"}, "scram-sha-256": {testbroker.Password, "wrong"}, "scram-sha-512": {testbroker.Password, "wrong"},
		"oauthbearer": {unsignedToken(time.Hour), unsignedToken(-time.Minute)},
	} {
		url := secure(testbroker.User, passwords[0], "&sasl="+mechanism)
		r.until("the broker knows the account", func() bool {
			client, err := mq.Open(r.ctx, url)
			return err == nil && client.Close() == nil
		})
		if _, err := mq.Open(r.ctx, secure(testbroker.User, passwords[1], "&sasl="+mechanism)); !errors.Is(err, mq.ErrDenied) {
			r.Errorf("%s with a bad login: %v", mechanism, err)
		}

		// Each subscription logs in anew, so it meets the credentials of the moment.
		var current atomic.Int32
		client := r.open(strings.Replace(url, testbroker.User+":"+passwords[0]+"@", "", 1), mq.WithCredentialsFunc(func(context.Context) (string, string, error) {
			return testbroker.User, passwords[current.Load()], nil
		}))
		sub, seen := r.consume(client, mechanism, nil, mq.WithBroadcast())
		_, err := client.Publish(r.ctx, r.topic, mq.Message{ID: mechanism})
		r.must(err)
		r.next(seen)
		r.must(sub.Shutdown(r.ctx))
		current.Store(1)
		if _, err := client.Subscribe(r.ctx, r.topic, "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error { return nil })); !errors.Is(err, mq.ErrDenied) {
			r.Errorf("%s: Subscribe after the login went bad: %v", mechanism, err)
		}
	}
	if _, err := mq.Open(r.ctx, strings.Replace(r.url, "://", "://user:password@", 1)); !errors.Is(err, mq.ErrDenied) {
		r.Errorf("a login where none is taken: %v", err)
	}
}

// An account with only what Provision grants can publish, retry, dead-letter, redrive, transact and ask.
func lockedDown(r *rig, secure func(user, password, query string) string) {
	r.topic += ".v1"
	shop := r.open(secure(testbroker.KafkaGuest, testbroker.Password, ""))
	if _, err := shop.Publish(r.ctx, r.topic, mq.Message{}); !errors.Is(err, mq.ErrDenied) || !strings.Contains(err.Error(), r.topic) {
		r.Errorf("Publish without a grant: %v", err)
	}
	r.must(r.open(secure(testbroker.User, testbroker.Password, "")).Provision(r.ctx, mq.Needs{
		User: testbroker.KafkaGuest, Publish: []string{r.topic}, Subscribe: []mq.SubscriptionNeeds{{Topic: r.topic, Group: "g"}},
		Request: []string{"quotes"}, Respond: []mq.SubscriptionNeeds{{Topic: "quotes", Group: "g"}}, ProducerGroups: []string{"checkout"},
	}))
	var producer mq.TxProducer
	r.until("the grants have reached the broker", func() bool {
		var err error
		producer, err = shop.TxProducer(r.ctx, "checkout", func(context.Context, *mq.Prepared) (mq.TxState, error) { return mq.TxCommit, nil })
		return err == nil
	})

	_, seen := r.consume(shop, "g", func(context.Context, *mq.Delivery) error { return errors.New("declined") },
		mq.WithMaxAttempts(2), mq.WithRetryDelay(func(int) time.Duration { return 1200 * time.Millisecond }))
	_, err := producer.Send(r.ctx, r.topic, mq.Message{}, func(context.Context, string) error { return nil })
	r.must(err)
	r.until("a dead letter is redriven", func() bool {
		n, err := shop.Redrive(r.ctx, r.topic, "g")
		r.must(err)
		return n > 0
	})
	for range 3 {
		r.next(seen)
	}
	_, err = shop.Respond(r.ctx, "quotes", "g", func(context.Context, *mq.Delivery) (mq.Message, error) { return mq.Message{}, nil })
	r.must(err)
	_, err = shop.Request(r.ctx, "quotes", mq.Message{})
	r.must(err)
	if err := shop.EnsureGroup(r.ctx, r.topic, "other"); !errors.Is(err, mq.ErrDenied) {
		r.Errorf("a group that was not provisioned: %v", err)
	}
}
