package rocket

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/testbroker"
)

const (
	// The older ACL takes no name shorter than seven characters.
	oldAdmin, oldUser = "administrator", "application"

	// guarded is the topic, the group and the producer group that oldUser is meant for.
	guarded = "guarded"
)

var guardedNeeds = mq.Needs{Publish: []string{guarded}, ProducerGroups: []string{guarded}, Subscribe: []mq.SubscriptionNeeds{
	{Topic: guarded, Group: guarded}, {Topic: mq.DeadLetterTopic(guarded, guarded), Group: "readers"},
}}

// mixed is a 4.9 broker, with changed delay levels and the older ACL, beside a 5.x one.
type mixed struct {
	url, version string
	// grants is what oldUser has. Each further user lacks one of them.
	grants []driver.Resource
}

func mixedCluster(t *testing.T) {
	m := mixed{version: os.Getenv("ROCKETMQ_VERSION")}
	if !strings.HasPrefix(m.version, "4.") {
		t.Skip("RocketMQ 4 starts only with ROCKETMQ_VERSION=4.9.7")
	}
	planner := open(t, testbroker.URL(t, testbroker.Rocket))
	plan, err := planner.Plan(t.Context(), guardedNeeds)
	must(t, errors.Join(err, planner.Close()))
	m.grants = slices.DeleteFunc(plan, func(r driver.Resource) bool { return r.Kind != "grant" })

	m.url = testbroker.StartRocket(t, testbroker.RocketOptions{Version: "5.5.1", Brokers: []testbroker.BrokerOptions{
		{Version: m.version, PlainACL: m.plainACL(), Properties: []string{"messageDelayLevel=10m 3s 2s 1h"}}, {},
	}}).URL
	var running sync.WaitGroup
	for name, test := range map[string]func(*testing.T){
		"Delays": m.delays, "Transactions": m.transactions, "Order": m.order, "OlderACL": m.olderACL,
		"MembersChange": func(t *testing.T) { membersChangeWithoutDuplicates(t, m.as(oldAdmin), 6) },
	} {
		running.Go(func() { t.Run(name, test) })
	}
	running.Wait()
}

func (m mixed) as(user string) string {
	return strings.Replace(m.url, "//", "//"+user+":"+testbroker.Password+"@", 1)
}

func (m mixed) plainACL() string {
	account := func(user string, grants []driver.Resource) string {
		perms := map[string][]string{}
		for _, grant := range grants {
			kind, name, _ := strings.Cut(grant.Name, ":")
			perms[kind] = append(perms[kind], name+"="+strings.ToUpper(strings.ReplaceAll(grant.Detail, ",", "|")))
		}
		return fmt.Sprintf("- {accessKey: %s, secretKey: %s, topicPerms: %s, groupPerms: %s}\n",
			user, testbroker.Password, mustJSON(perms["Topic"]), mustJSON(perms["Group"]))
	}
	text := fmt.Sprintf("accounts:\n- {accessKey: %s, secretKey: %s, admin: true}\n", oldAdmin, testbroker.Password) + account(oldUser, m.grants)
	for i := range m.grants {
		text += account(fmt.Sprint(oldUser, i), slices.Delete(slices.Clone(m.grants), i, i+1))
	}
	return text
}

func (m mixed) config(t *testing.T, user string) driver.Config {
	cfg := testConfig(t, m.url)
	cfg.Username, cfg.Password = user, driver.NewSecret(testbroker.Password)
	return cfg
}

// everywhere returns messages whose keys reach every queue of both brokers.
func everywhere(prefix string) []mq.Message {
	msgs := numbered(prefix, 48)
	for i := range msgs {
		msgs[i].ID, msgs[i].Key = string(msgs[i].Body), fmt.Sprint(i)
	}
	return msgs
}

func (m mixed) delays(t *testing.T) {
	if caps := openDriver(t, m.config(t, oldAdmin)).Capabilities(); caps.Version != m.version || caps.DelayMargin != 2*time.Second {
		t.Fatalf("got %+v", caps)
	}
	c, topic := open(t, m.as(oldAdmin)), "orders"
	retriesAndDeadLetters(t, c, topic, "first")

	got := subscribe(t, c, topic, "late", nil)
	var delays []time.Duration
	for i := range 64 { // in turn to each queue of both brokers
		delays = append(delays, time.Duration(i)*125*time.Millisecond)
	}
	t.Logf("at most %v late", delaysAreKept(t, c, topic, got, delays...))
	if got.distinct() != len(delays) {
		t.Errorf("the late group got %d messages, want %d", got.distinct(), len(delays))
	}
	_, err := c.Subscribe(t.Context(), topic, "late", mq.HandlerFunc(ignore), mq.WithOrdering())
	wantError(t, err, driver.ErrInvalid)
}

// Each broker has halves that are committed, rolled back, and left for a checker to do either.
func (m mixed) transactions(t *testing.T) {
	c, topic := open(t, m.as(oldAdmin)), "payments"
	got := subscribe(t, c, topic, "g", nil)
	var refused sync.Map
	p, err := c.TxProducer(t.Context(), "shop", func(_ context.Context, p *mq.Prepared) (mq.TxState, error) {
		switch {
		case strings.HasPrefix(p.ID, "approved"):
			return mq.TxCommit, nil
		case strings.HasPrefix(p.ID, "refused"):
			refused.Store(p.ID, true)
			return mq.TxRollback, nil
		}
		return mq.TxUnknown, nil
	}, mq.WithCheckAfter(time.Second))
	must(t, err)
	for _, fate := range []string{"rolled-back", "refused", "committed", "approved"} {
		must(t, driverkit.Each(everywhere(fate), func(_ int, msg mq.Message) error {
			tx, err := p.Prepare(t.Context(), topic, msg)
			switch {
			case err != nil:
				return err
			case fate == "committed":
				return tx.Commit(t.Context())
			case fate == "rolled-back":
				return tx.Rollback(t.Context(), "test")
			}
			return nil
		}))
	}
	for _, msg := range everywhere("refused") {
		eventually(t, "the checker is asked about "+msg.ID, func() bool { _, asked := refused.Load(msg.ID); return asked })
	}
	want := slices.Concat(everywhere("committed"), everywhere("approved"))
	got.awaitAll(t, want)
	want = append(want, everywhere("last")...)
	publish(t, c, topic, everywhere("last")...)
	got.awaitAll(t, want)
	if got.distinct() != len(want) {
		t.Errorf("%d messages arrived, want %d", got.distinct(), len(want))
	}
	for _, msg := range want {
		if n := len(got.of(msg.ID)); n != 1 {
			t.Errorf("%s arrived %d times", msg.ID, n)
		}
	}
}

// A member joins in each round, and the one before the last leaves.
func (m mixed) order(t *testing.T) {
	const rounds, steps = 4, 5
	c, topic := open(t, m.as(oldAdmin)), "ledger"
	var mu sync.Mutex
	var members []*arrivals
	got, want := map[string]string{}, map[string]string{}
	record := func(d *mq.Delivery) error {
		time.Sleep(5 * time.Millisecond) // so that queues move with work left in them
		mu.Lock()
		defer mu.Unlock()
		got[d.Key] += " " + d.ID
		return nil
	}
	for round := range rounds {
		for step := range steps {
			msgs := everywhere(fmt.Sprint(round, ".", step, "-"))
			publish(t, c, topic, msgs...)
			for _, msg := range msgs {
				want[msg.Key] += " " + msg.ID
			}
		}
		members = append(members, subscribe(t, c, topic, "g", record, mq.WithOrdering(), mq.WithConcurrency(4)))
		if round >= 2 {
			must(t, members[round-2].Shutdown(t.Context()))
		}
	}
	for key := range want {
		eventually(t, "key "+key+" is complete", func() bool {
			mu.Lock()
			defer mu.Unlock()
			return len(got[key]) >= len(want[key])
		})
	}
	must(t, c.Close())
	for key := range want {
		if got[key] != want[key] {
			t.Errorf("key %s came as%s, want%s", key, got[key], want[key])
		}
	}
}

func (m mixed) olderACL(t *testing.T) {
	must(t, open(t, m.as(oldAdmin)).Provision(t.Context(), guardedNeeds))
	for _, user := range []string{oldUser, "a-stranger"} {
		_, err := mq.Open(t.Context(), m.url, mq.WithCredentials(user, "marker-secret"))
		if wantError(t, err, driver.ErrDenied); strings.Contains(err.Error(), "marker-secret") {
			t.Errorf("%q shows the password", err)
		}
	}

	for i, grant := range m.grants {
		t.Run("Without"+grant.Name, func(t *testing.T) { m.isDenied(t, fmt.Sprint(oldUser, i), grant.Name) })
	}

	c := open(t, m.as(oldUser))
	retriesAndDeadLetters(t, c, guarded, guarded)
	transactionsResolve(t, c, guarded, guarded, subscribe(t, c, guarded, guarded, nil))
}

// isDenied checks that the grant which a user lacks is named as soon as it is needed.
func (m mixed) isDenied(t *testing.T, user, grant string) {
	c := open(t, m.as(user))
	_, name, _ := strings.Cut(grant, ":")
	if grant == "Topic:"+guarded {
		wantError(t, driverkit.Each(everywhere("denied"), func(_ int, msg mq.Message) error {
			msg.Delay = time.Hour // so that it goes alone: 4.9.7 checks no grant for a batch
			_, err := c.Publish(t.Context(), guarded, msg)
			return err
		}), driver.ErrDenied, name)
	}
	var err error
	for _, topic := range []string{guarded, mq.DeadLetterTopic(guarded, guarded), mq.ParkedTopic(guarded)} {
		if err == nil {
			_, err = c.Subscribe(t.Context(), topic, guarded, mq.HandlerFunc(ignore))
		}
	}
	if err == nil {
		_, err = c.TxProducer(t.Context(), guarded, alwaysCommit)
	}
	wantError(t, err, driver.ErrDenied, `"`+name+`"`)
}
