package upgrade

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/internal/upgrade/peer"
	"github.com/mq/mq/mqsql"
)

const (
	timeout = time.Minute
	// delay outlasts the change of version, so that a message is in the broker's timer meanwhile.
	delay = 5 * time.Second
	none  = false
)

var (
	brokers         = []testbroker.Name{testbroker.NSQ, testbroker.Rabbit, testbroker.Rocket}
	orderingBrokers = brokers[1:]
)

// service is the processes of one test, with its own topic, and the account of its messages.
type service struct {
	*testing.T
	url, topic string
	processes  []*process
	sent       []sent
	events     []event
}

type sent struct {
	mq.Message
	from, until time.Time // the call that sent it
}

type event struct {
	peer.Event
	by *process
}

func on(t *testing.T, brokers []testbroker.Name, test func(s *service)) {
	t.Parallel()
	for _, broker := range brokers {
		t.Run(string(broker), func(t *testing.T) {
			t.Parallel()
			test(newService(t, broker))
		})
	}
}

func newService(t *testing.T, broker testbroker.Name) *service {
	return &service{T: t, url: testbroker.URL(t, broker), topic: "upgrade." + mq.NewID()[:12]}
}

func (s *service) start(v version) *process {
	s.Helper()
	p := start(s.T, v)
	url := s.url
	if v == released { // which has no key for the management plugin
		url, _, _ = strings.Cut(url, "?management=")
	}
	p.do("Open", url)
	s.processes = append(s.processes, p)
	return p
}

// group has the topic in its name, as RocketMQ's groups and all producer groups span topics.
func (s *service) group() string { return s.topic + ".group" }

func (s *service) member(ordered bool) peer.Member {
	return peer.Member{Topic: s.topic, Group: s.group(), Ordered: ordered}
}

func (s *service) producer(checkAfter time.Duration) peer.Producer {
	return peer.Producer{Group: s.topic + ".producers", CheckAfter: checkAfter}
}

// message has every field set. headers are names and values in turn.
func message(key string, headers ...string) mq.Message {
	id := mq.NewID()
	msg := mq.Message{ID: "id-" + id, Key: key, Tag: "tag", Body: []byte("\x00\xff" + id), Headers: map[string]string{"empty": "", "odd": "\x01é"}}
	for pair := range slices.Chunk(headers, 2) {
		msg.Headers[pair[0]] = pair[1]
	}
	return msg
}

func delayed(msg mq.Message) mq.Message {
	msg.Delay = delay
	return msg
}

// keyed returns n messages, on eight keys in turn.
func keyed(n int) (msgs []mq.Message) {
	for i := range n {
		msgs = append(msgs, message(fmt.Sprint("key-", i%8)))
	}
	return msgs
}

// undecided returns transactions for a checker: of each outcome, with and without an ID of the user's.
func undecided() (msgs []mq.Message) {
	for _, outcome := range []mq.TxState{mq.TxCommit, mq.TxRollback} {
		named, unnamed := message("", peer.Undecided, "1", peer.Outcome, outcome.String()), message("", peer.Undecided, "1", peer.Outcome, outcome.String())
		unnamed.ID = ""
		msgs = append(msgs, named, unnamed)
	}
	return msgs
}

// send passes msgs to a method of p that takes a batch.
func (s *service) send(p *process, method string, msgs ...mq.Message) {
	s.Helper()
	from := time.Now()
	p.do(method, peer.Batch{Topic: s.topic, Messages: msgs})
	for _, msg := range msgs {
		s.sent = append(s.sent, sent{msg, from, time.Now()})
	}
}

func (s *service) collect() {
	s.Helper()
	for _, p := range s.processes {
		var events []peer.Event
		p.ask("Events", none, &events)
		for _, e := range events {
			s.events = append(s.events, event{e, p})
		}
	}
	slices.SortStableFunc(s.events, func(a, b event) int { return a.At.Compare(b.At) })
}

func (s *service) until(what string, holds func() bool) {
	s.Helper()
	for deadline := time.Now().Add(timeout); ; time.Sleep(50 * time.Millisecond) {
		if s.collect(); holds() {
			return
		}
		if time.Now().After(deadline) {
			missing := s.outstanding()
			s.Fatalf("still waiting until %s; %d of %d messages are outstanding, such as %+v", what, len(missing), len(s.sent), missing[:min(len(missing), 3)])
		}
	}
}

// first returns the earliest event of a kind for msg. The bodies are unique.
func (s *service) first(kind peer.Kind, msg mq.Message) (_ event, found bool) {
	for _, e := range s.events {
		if e.Kind == kind && bytes.Equal(e.Body, msg.Body) {
			return e, true
		}
	}
	return event{}, false
}

func (s *service) has(kind peer.Kind, msg mq.Message) bool {
	_, found := s.first(kind, msg)
	return found
}

func (s *service) hasFinishedAny(p *process) bool {
	return slices.ContainsFunc(s.events, func(e event) bool { return e.by == p && e.Kind == peer.Finished })
}

func rolledBack(msg mq.Message) bool { return msg.Headers[peer.Outcome] == mq.TxRollback.String() }

// outstanding returns the messages that have yet to be finished, or rolled back by a checker.
func (s *service) outstanding() (msgs []mq.Message) {
	for _, m := range s.sent {
		if rolledBack(m.Message) && (m.Headers[peer.Undecided] == "" || s.has(peer.Checked, m.Message)) || s.has(peer.Finished, m.Message) {
			continue
		}
		msgs = append(msgs, m.Message)
	}
	return msgs
}

func (s *service) awaitAll() {
	s.Helper()
	s.until("every message has arrived", func() bool { return len(s.outstanding()) == 0 })
}

// audit waits for every message, stops the service, and checks that each arrived
// whole and not early, and that none arrived after a rollback.
func (s *service) audit() {
	s.Helper()
	s.awaitAll()
	for _, p := range s.processes {
		p.do("Close", none)
	}
	s.collect()
	for _, m := range s.sent {
		got, finished := s.first(peer.Finished, m.Message)
		delete(got.Headers, mqsql.FenceHeader)
		switch {
		case !finished:
		case rolledBack(m.Message):
			s.Errorf("%s arrived after its rollback", got.ID)
		case m.ID != "" && got.ID != m.ID || got.Key != m.Key || got.Tag != m.Tag || !maps.Equal(got.Headers, m.Headers):
			s.Errorf("%+v arrived as %+v", m.Message, got.Message)
		case got.At.Before(m.from.Add(m.Delay)):
			s.Errorf("%s arrived %v into a delay of %v", got.ID, got.At.Sub(m.from), m.Delay)
		}
	}
}

// auditTimestamps allows for a time that is stored in milliseconds.
func (s *service) auditTimestamps() {
	s.Helper()
	for _, m := range s.sent {
		got, finished := s.first(peer.Finished, m.Message)
		if finished && (got.Timestamp.Before(m.from.Add(-2*time.Millisecond)) || got.Timestamp.After(m.until.Add(2*time.Millisecond))) {
			s.Errorf("%s was sent from %v until %v, and has the timestamp %v", got.ID, m.from, m.until, got.Timestamp)
		}
	}
}

// auditOrder checks that no message was started before the one before it of its key had finished.
func (s *service) auditOrder() {
	s.Helper()
	previous := map[string]event{}
	for _, m := range s.sent {
		if m.Key == "" {
			continue
		}
		finished, _ := s.first(peer.Finished, m.Message)
		started := finished
		if failed, found := s.first(peer.Failed, m.Message); found {
			started = failed
		}
		if before := previous[m.Key]; started.At.Before(before.At) {
			s.Errorf("on %s, %s at a %s member overtook %s at a %s one", m.Key, m.ID, started.by.version, before.ID, before.by.version)
		}
		previous[m.Key] = finished
	}
}
