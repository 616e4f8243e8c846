package mq_test

import (
	"context"
	"errors"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

func TestBadURLNamesTheCauseAndShowsNoSecret(t *testing.T) {
	for raw, cause := range map[string]string{
		"":                               "scheme",
		"u:hunter2@h:5672":               "scheme",
		"MQ_URL=amqp://u:hunter2@h":      "scheme",
		"amqp://u:hunter2/x@h":           "%2F",
		"amqp://u:12?hunter2@h":          "%3F",
		"amqp://u:100%hunter2@h":         "%25",
		"amqp://u:hunter2":               "port",
		"amqp://h:99999":                 "port",
		"amqp://::1":                     "brackets",
		"nsq://a b":                      "commas",
		"nsq://h?auth_secret=a@hunter2":  "%40",
		"mem://x?heartbeat=hunter2":      "heartbeat must be a positive duration",
		"mem://x?heartbeat=10":           "with a unit",
		"mem://x?hartbeat=1s":            `did you mean "heartbeat"`,
		"mem://x?auth_secret=a&hunter2":  "unknown URL key",
		"mem://x?tls=false&tls_ca=a.pem": "asks for TLS",
		"mem://x?tls_ca=/no/such.pem":    "tls_ca",
		"rabbitmq://u:hunter2@h":         `amqp://, with import _ "github.com/mq/mq/rabbit"`,
		"nsq://h&auth_secret=hunter2":    "follows a ?",
		"mem://x?auth_secret:hunter2":    "key=value",
		"nqs://h":                        "nsq://",
	} {
		_, err := mq.Open(t.Context(), raw)
		if !errors.Is(err, mq.ErrInvalid) || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("Open(%q) = %v; want ErrInvalid naming %q, without the secret", raw, err, cause)
		}
	}
}

// late is a broker that is up after a minute, and then perhaps refuses the login.
type late struct {
	*mortal
	upAt    time.Time
	refusal error
}

func (l late) Open(context.Context, driver.Config) (driver.Conn, error) {
	if time.Now().Before(l.upAt) {
		return nil, mq.ErrUnavailable
	}
	return l.mortal, l.refusal
}

func TestWaitingForTheBroker(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		broker := late{&mortal{stub: &stub{}}, time.Now().Add(time.Minute), nil}
		_, err := mq.OpenDriver(t.Context(), broker, "stub://")
		r.fails(err, mq.ErrUnavailable)
		client, err := mq.OpenDriver(t.Context(), broker, "stub://", mq.WithWaitForBroker(), mq.WithLogger(quiet))
		r.ok(err)
		defer func() { r.ok(client.Close()) }()

		r.started(client.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(work)))
		broker.crash()
		r.after(time.Second)
		if all := client.Subscriptions(); len(all) != 1 || all[0].State != mq.StateReconnecting || !errors.Is(all[0].Cause, mq.ErrUnavailable) {
			t.Errorf("Subscriptions = %v", all)
		}

		broker.refusal = mq.ErrDenied
		_, err = mq.OpenDriver(t.Context(), broker, "stub://", mq.WithWaitForBroker())
		r.fails(err, mq.ErrDenied)
	})
}

func TestCredentialsFuncThatFailsIsAnOutage(t *testing.T) {
	for cause, get := range map[string]func(ctx context.Context){
		"oops":     func(context.Context) { panic("oops") },
		"deadline": func(context.Context) { time.Sleep(time.Hour) },
	} {
		withRig(t, func(t *testing.T, r *rig) {
			defer time.Sleep(time.Hour)
			start := time.Now()
			_, err := mq.Open(t.Context(), r.url, mq.WithCredentialsFunc(func(ctx context.Context) (_, _ string, _ error) {
				get(ctx)
				return "", "", nil
			}))
			if r.fails(err, mq.ErrUnavailable); !strings.Contains(err.Error(), cause) || time.Since(start) > 10*time.Second {
				t.Errorf("after %v: %v", time.Since(start), err)
			}
		})
	}
}

func TestLargestIntIsNoLimit(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		client := r.open(mq.WithPublishLimit(math.MaxInt, math.MaxInt))
		r.ok(client.PublishAsync(t.Context(), "other", mq.Message{}).Wait(t.Context()))
	})
	most := mq.WithMaxInFlight(math.MaxInt)
	for _, opts := range [][]mq.SubscribeOption{
		{most, mq.WithBatchSize(math.MaxInt)}, {most, mq.WithConcurrency(math.MaxInt)}, {mq.WithBatchSize(math.MaxInt)},
	} {
		withRig(t, func(t *testing.T, r *rig) {
			r.started(r.SubscribeBatch(t.Context(), "jobs", "workers", func(_ context.Context, b *mq.Batch) error {
				r.note(b.Deliveries[0].ID)
				return nil
			}, opts...))
			for _, id := range []string{"a", "b"} {
				r.send(id)
				r.same(r.after(time.Minute), id)
			}
		})
	}
}

func TestUnsetArgumentsAreRefused(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.fails(r.Rewind(t.Context(), "jobs", "workers", time.Time{}), mq.ErrInvalid)
		_, err := mq.Open(t.Context(), r.url, mq.WithOptionsFor(nil))
		r.fails(err, mq.ErrInvalid)
	})
}
