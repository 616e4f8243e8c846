package mqtest

import (
	"context"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/mqtest/internal/tap"
	"github.com/mq/mq/mqtest/internal/tether"
)

// client is an [mq.Client] with a network and a log of its own. Its lower-case
// methods fail the check on an error.
type client struct {
	*mq.Client
	t   *trial
	net *faultnet.Network
	log *logbook
}

// open returns a client with default settings, which ends with the check.
func (t *trial) open(opts ...mq.Option) *client {
	t.Helper()
	return t.openOn(t.Driver, opts...)
}

// openTapped is open with hooks between mq and the driver.
func (t *trial) openTapped(hooks tap.Hooks) *client {
	t.Helper()
	return t.openOn(tap.Driver(t.Driver, hooks))
}

// openFaulty is open for a client whose network the check will break.
func (t *trial) openFaulty(opts ...mq.Option) *client {
	t.Helper()
	return t.openOn(t.faultyDriver(), append(t.shortLease(), opts...)...)
}

func (t *trial) faultyDriver() driver.Driver {
	if t.InProcess {
		return tether.Driver(t.Driver)
	}
	return t.Driver
}

// shortLease makes the broker take back soon what a lost connection held.
func (t *trial) shortLease() []mq.Option {
	if t.facts.Lease == 0 || t.MessageTimeout == 0 {
		return nil
	}
	return []mq.Option{mq.WithMessageTimeout(t.MessageTimeout)}
}

func (t *trial) openOn(d driver.Driver, opts ...mq.Option) *client {
	t.Helper()
	c := t.newClient()
	t.must(c.connect(d, t.URL, opts...), "Open")
	return c
}

// newClient returns a client that has yet to connect.
func (t *trial) newClient() *client {
	dial := new(net.Dialer).DialContext
	if t.InProcess {
		dial = tether.Echo
	}
	c := &client{t: t, net: faultnet.New(dial), log: new(logbook)}
	t.Cleanup(c.cleanUp)
	return c
}

func (c *client) connect(d driver.Driver, url string, opts ...mq.Option) (err error) {
	// The context must bound this call alone.
	ctx, cancel := context.WithCancel(c.t.ctx)
	defer cancel()
	logger := slog.New(slog.NewTextHandler(c.log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	own := []mq.Option{mq.WithLogger(logger), mq.WithDialer(c.net.Dial)}
	c.Client, err = mq.OpenDriver(ctx, d, url, slices.Concat(c.t.Options, own, opts)...)
	return err
}

// cleanUp holds every client of every check to leaving no socket behind.
func (c *client) cleanUp() {
	c.net.Heal()
	if c.Client != nil {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		if err := c.Shutdown(ctx); err != nil && ctx.Err() != nil {
			c.t.Errorf("the last Shutdown ran out of time: %v", err)
		}
	}
	if !c.t.reaches(0, func() int { return -c.net.Open() }) {
		c.t.Errorf("%d sockets left open after Shutdown", c.net.Open())
	}
	if text := c.log.tail(20); c.t.Failed() && text != "" {
		c.t.Logf("a client's log ends:\n%s", text)
	}
}

// publish returns the IDs of msgs once all are confirmed.
func (c *client) publish(topic string, msgs ...mq.Message) []string {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.ctx, 2*patience)
	defer cancel()
	if len(msgs) == 1 {
		id, err := c.Publish(ctx, topic, msgs[0])
		c.t.must(err, "Publish")
		return []string{id}
	}
	ids, err := c.PublishBatch(ctx, topic, msgs)
	c.t.must(err, "PublishBatch")
	return ids
}

// publishing returns a call that publishes msg, for [trial.briefly].
func (c *client) publishing(topic string, msg mq.Message) func(context.Context) error {
	return func(ctx context.Context) error {
		_, err := c.Publish(ctx, topic, msg)
		return err
	}
}

// newTopic returns a unique topic that has the given groups.
func (c *client) newTopic(groups ...string) string {
	c.t.Helper()
	topic := uniqueName()
	for _, group := range groups {
		c.t.must(c.EnsureGroup(c.t.ctx, topic, group), "EnsureGroup")
	}
	return topic
}

// deadLetters lists billing's dead letters by ID, and leaves them in place.
func (c *client) deadLetters(topic string) []string {
	c.t.Helper()
	var ids []string
	for d, err := range c.DeadLetters(c.t.ctx, topic, billing) {
		c.t.must(err, "DeadLetters")
		ids = append(ids, d.ID)
	}
	slices.Sort(ids)
	return ids
}

// shutDown stops a client, a subscription or a producer, which must go cleanly.
func (t *trial) shutDown(s interface{ Shutdown(context.Context) error }) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.ctx, patience)
	defer cancel()
	t.must(s.Shutdown(ctx), "Shutdown")
}

// cut resets the client's connections, of which there must be some.
func (c *client) cut() {
	c.t.Helper()
	c.t.until("there is a connection to cut", func() bool { return c.net.Cut() > 0 })
}

// vanish ends the client without another word to its broker.
func (c *client) vanish() {
	c.net.Inject(faultnet.Refuse)
	expired, cancel := context.WithCancel(c.t.ctx)
	cancel()
	_ = c.Shutdown(expired)
}

// awaitFault proves that the injected fault has met the client's traffic.
func (c *client) awaitFault() {
	c.t.Helper()
	c.t.until("the fault fires", func() bool { return c.net.Hits() > 0 })
}

// logbook collects a client's log.
type logbook struct {
	mu    sync.Mutex
	lines []string
}

func (l *logbook) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, string(line))
	return len(line), nil
}

func (l *logbook) tail(lines int) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Join(l.lines[max(0, len(l.lines)-lines):], "")
}

func (l *logbook) mentions(text string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.ContainsFunc(l.lines, func(line string) bool { return strings.Contains(line, text) })
}

func (l *logbook) complains() bool { return l.mentions("level=WARN") || l.mentions("level=ERROR") }
