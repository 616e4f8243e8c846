package rocket

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

// quickRenewal makes a broker's longest wait 4 s, and so the age of renewal 2 s.
const quickRenewal = "timerMaxDelaySec=4"

func TestConsumingFromTwoBrokers(t *testing.T) {
	t.Parallel()
	options := testbroker.BrokerOptions{DefaultTiming: true, Properties: []string{quickRenewal}}
	cluster := testbroker.StartRocket(t, testbroker.RocketOptions{Brokers: []testbroker.BrokerOptions{options, options}})
	t.Run("Healthy", func(t *testing.T) {
		t.Run("Renewal", func(t *testing.T) { renewalKeepsEachDeadLetterOnce(t, cluster.URL) })
		t.Run("SlowScan", func(t *testing.T) { aScanWaitsForASlowBroker(t, cluster) })
	})
	t.Run("Killed", func(t *testing.T) { aKilledBrokerShowsAndRepeatsNothing(t, cluster) })
}

// The broker is killed before it has written down the offsets, or its timer's place.
func aKilledBrokerShowsAndRepeatsNothing(t *testing.T, cluster *testbroker.RocketCluster) {
	var cause atomic.Pointer[error]
	hooks := mq.WithHooks(mq.Hooks{Degraded: func(_, _ string, err error) { cause.Store(&err) }})
	c, topic := open(t, cluster.URL, hooks), unique("killed")
	members := []*arrivals{subscribe(t, c, topic, "g", nil), subscribe(t, open(t, cluster.URL), topic, "g", nil)}
	var sent []mq.Message
	count := func(m mq.Message) int { return len(members[0].of(string(m.Body))) + len(members[1].of(string(m.Body))) }
	exchange := func(prefix string) {
		msgs := numbered(prefix, 400)
		for i := range msgs {
			if msgs[i].Key = fmt.Sprint(i); i%2 == 0 {
				msgs[i].DeliverAt = time.Now().Add(2 * time.Second)
			}
		}
		publish(t, c, topic, msgs...)
		for _, m := range msgs {
			eventually(t, string(m.Body)+" arrives", func() bool { return count(m) > 0 })
		}
		eventually(t, "all are finished", func() bool {
			stats, err := c.Stats(t.Context(), topic, "g")
			return err == nil && stats[0].Ready+stats[0].InFlight == 0
		})
		sent = append(sent, msgs...)
	}
	exchange("before")

	must(t, cluster.Brokers[1].Kill())
	eventually(t, "the loss shows", func() bool { return members[0].State() == mq.StateDegraded && cause.Load() != nil })
	if err := *cause.Load(); err == nil || !strings.Contains(err.Error(), "broker b1") {
		t.Errorf("the cause is %v, which does not name the broker", err)
	}
	// So it does to a client that has never seen that broker.
	late := open(t, cluster.URL)
	newcomer := subscribe(t, late, topic, "other", nil)
	listener := subscribe(t, late, topic, "listener", nil, mq.WithBroadcast())
	eventually(t, "the loss shows to newcomers", func() bool {
		return newcomer.State() == mq.StateDegraded && listener.State() == mq.StateDegraded
	})
	_, err := late.Stats(t.Context(), topic, "g")
	wantError(t, err, mq.ErrUnavailable, "b1")

	must(t, cluster.Brokers[1].Start())
	eventually(t, "the return shows", func() bool {
		return members[0].State() == mq.StateRunning && newcomer.State() == mq.StateRunning && listener.State() == mq.StateRunning && *cause.Load() == nil
	})

	exchange("after")
	if repeated := slices.DeleteFunc(sent, func(m mq.Message) bool { return count(m) == 1 }); len(repeated) > 0 {
		t.Errorf("%d messages were repeated, such as %s", len(repeated), repeated[0].Body)
	}
}

func reject(*mq.Delivery) error { return errors.New("no good") }

// makeDeadLetters makes n dead letters, and leaves the member that did so running.
func makeDeadLetters(t *testing.T, c *mq.Client, topic string, n int) *arrivals {
	member := subscribe(t, c, topic, "g", reject, mq.WithMaxAttempts(1))
	publish(t, c, topic, numbered("m", n)...)
	eventually(t, "all are dead letters", func() bool {
		stats, err := c.Stats(t.Context(), topic, "g")
		return err == nil && stats[0].Ready+stats[0].InFlight == 0 && stats[0].DeadLetters >= int64(n)
	})
	return member
}

// expectListed checks that there are n dead letters, each once.
func expectListed(t *testing.T, c *mq.Client, topic string, n int) {
	t.Helper()
	listed, bodies := 0, map[string]bool{}
	for d, err := range c.DeadLetters(t.Context(), topic, "g") {
		must(t, err)
		listed, bodies[string(d.Body)] = listed+1, true
	}
	if listed != n || len(bodies) != n {
		t.Fatalf("%s has %d dead letters, %d of them distinct; want %d", topic, listed, len(bodies), n)
	}
}

// tally counts what a topic's queues hold, finished or not, and what they have lost to age.
func tally(t *testing.T, c *conn, name string) (stored, deleted int64) {
	topic := c.topicFor(driver.Address{Topic: name})
	must(t, topic.visit(t.Context(), func(s *session, queues int) error {
		for index := range queues {
			got, err := s.read(t.Context(), queueID{topic.name, index}, "tally", 0, 1)
			if err != nil {
				return err
			}
			stored, deleted = stored+got.end, deleted+got.first
		}
		return nil
	}))
	return stored, deleted
}

func renewalKeepsEachDeadLetterOnce(t *testing.T, url string) {
	t.Parallel()
	const n = 200
	c, admin, topic := open(t, url+"?queues=2"), openDriver(t, testConfig(t, url)), unique("renewed")
	dead := mq.DeadLetterTopic(topic, "g")
	awaitRenewal := func() {
		before, _ := tally(t, admin, dead)
		eventually(t, "the dead letters are renewed", func() bool {
			stored, _ := tally(t, admin, dead)
			return stored >= before+n
		})
	}
	members := []*arrivals{makeDeadLetters(t, c, topic, n), subscribe(t, c, topic, "g", reject, mq.WithMaxAttempts(1))}
	for range 2 {
		awaitRenewal()
		expectListed(t, c, topic, n)
	}
	must(t, errors.Join(members[0].Shutdown(t.Context()), members[1].Shutdown(t.Context())))

	// A reader that holds them, and fails them all, renews them too.
	reader := subscribe(t, c, dead, "any", func(*mq.Delivery) error { return errors.New("not now") },
		mq.WithRetryDelay(func(int) time.Duration { return time.Hour }), mq.WithMaxInFlight(n))
	awaitRenewal()
	must(t, reader.Shutdown(t.Context()))
	if stats, err := c.Stats(t.Context(), topic, "g"); err != nil || stats[0].DeadLetters != n {
		t.Errorf("got %+v, %v; want %d dead letters", stats, err, n)
	}
}

// slowToHandOver withholds the first reply that carries a dead letter.
type slowToHandOver struct {
	net.Conn
	delayed bool
}

func (c *slowToHandOver) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if !c.delayed && strings.Contains(string(b[:n]), "no good") {
		c.delayed = true
		time.Sleep(5 * time.Second)
	}
	return n, err
}

func aScanWaitsForASlowBroker(t *testing.T, cluster *testbroker.RocketCluster) {
	t.Parallel()
	const n = 100
	topic := unique("slow")
	must(t, makeDeadLetters(t, open(t, cluster.URL), topic, n).Shutdown(t.Context()))
	c := open(t, cluster.URL, mq.WithDialer(func(ctx context.Context, network, address string) (net.Conn, error) {
		socket, err := new(net.Dialer).DialContext(ctx, network, address)
		if err == nil && address == cluster.Brokers[1].Advertised {
			socket = &slowToHandOver{Conn: socket}
		}
		return socket, err
	}))
	if redriven, err := c.Redrive(t.Context(), topic, "g"); redriven != n || err != nil {
		t.Errorf("redrove %d of %d: %v", redriven, n, err)
	}
}

// A broker first cleans its disk a minute after it starts. The test dates its files
// back, since the shortest retention is an hour.
func TestSlowDeadLettersOutliveTheRetention(t *testing.T) {
	testbroker.Slow(t)
	t.Parallel()
	var hours []string
	for hour := range 24 {
		hours = append(hours, fmt.Sprintf("%02d", hour))
	}
	cluster := testbroker.StartRocket(t, testbroker.RocketOptions{Brokers: []testbroker.BrokerOptions{{DefaultTiming: true, Properties: []string{
		quickRenewal, "fileReservedTime=1", "deleteWhen=" + strings.Join(hours, ";"), "mappedFileSizeCommitLog=1048576", "cleanResourceInterval=1000",
	}}}})
	const n = 50
	c, admin := open(t, cluster.URL+"?queues=2"), openDriver(t, testConfig(t, cluster.URL))
	kept, abandoned, producers := unique("kept"), unique("abandoned"), unique("shop")
	makeDeadLetters(t, c, kept, n)
	must(t, makeDeadLetters(t, c, abandoned, n).Shutdown(t.Context()))
	p, err := c.TxProducer(t.Context(), producers, func(context.Context, *mq.Prepared) (mq.TxState, error) { return mq.TxUnknown, nil },
		mq.WithCheckAfter(time.Second), mq.WithParkAfter(2*time.Second))
	must(t, err)
	_, err = p.Prepare(t.Context(), unique("orders"), mq.Message{Body: []byte("undecided"), DeliverAt: time.Now().Add(time.Second)})
	must(t, err)

	cleaned := map[string]bool{mq.DeadLetterTopic(kept, "g"): false, mq.DeadLetterTopic(abandoned, "g"): false, mq.ParkedTopic(producers): false}
	for began := time.Now(); slices.Contains(slices.Collect(maps.Values(cleaned)), false); time.Sleep(time.Second) {
		if time.Since(began) > 3*time.Minute {
			t.Fatalf("the broker has not cleaned all of %v", cleaned)
		}
		publish(t, c, "filler", mq.Message{Body: make([]byte, 200<<10)})
		files, err := filepath.Glob(filepath.Join(cluster.Brokers[0].Dir(), "store", "commitlog", "*"))
		must(t, err)
		for _, file := range files[:max(len(files)-6, 0)] { // those of the last 20 s stay
			_ = os.Chtimes(file, time.Time{}, time.Now().Add(-2*time.Hour)) // unless it has just been deleted
		}
		for topic := range cleaned {
			_, deleted := tally(t, admin, topic)
			cleaned[topic] = deleted > 0
		}
	}
	expectListed(t, c, kept, n)
	expectListed(t, c, mq.ParkedTopic(producers), 1)
	expectListed(t, c, abandoned, 0)
}
