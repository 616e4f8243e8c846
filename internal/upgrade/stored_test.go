package upgrade

import (
	"bytes"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/upgrade/peer"
)

// createGroup leaves a group with no member.
func (s *service) createGroup(p *process, ordered bool) {
	s.Helper()
	p.do("Subscribe", s.member(ordered))
	p.do("Leave", none)
}

func TestStoredPlainDelayedAndRetried(t *testing.T) {
	on(t, brokers, func(s *service) {
		old, retried := s.start(released), message("", peer.RetryAfter, delay.String())
		old.do("Subscribe", s.member(false))
		s.send(old, "Publish", retried)
		s.until("it has failed", func() bool { return s.has(peer.Failed, retried) })
		old.do("Leave", none)
		s.send(old, "Publish", append(keyed(16), message(""), delayed(message("")), delayed(message("key")))...)
		old.do("Close", none)

		s.start(present).do("Subscribe", s.member(false))
		s.audit()
		s.auditTimestamps()
		failed, _ := s.first(peer.Failed, retried)
		if got, _ := s.first(peer.Finished, retried); got.Attempts != 2 || got.At.Sub(failed.At) < delay {
			s.Errorf("the retry came as attempt %d after %v, want 2 after %v", got.Attempts, got.At.Sub(failed.At), delay)
		}
	})
}

func TestStoredDeadLetters(t *testing.T) {
	on(t, brokers, func(s *service) {
		old, dead, rejecting := s.start(released), message("key", peer.Reject, "no such order"), s.member(false)
		rejecting.Rejecting = true
		old.do("Subscribe", rejecting)
		s.send(old, "Publish", dead)
		s.until("it has failed", func() bool { return s.has(peer.Failed, dead) })
		old.do("Close", none)

		client, err := mq.Open(s.Context(), s.url)
		must(s.T, err)
		defer func() { must(s.T, client.Close()) }()
		listed := 0
		for d, err := range client.DeadLetters(s.Context(), s.topic, s.group()) {
			must(s.T, err)
			if listed++; d.ID != dead.ID || !bytes.Equal(d.Body, dead.Body) || d.DeadLetter.Attempts != 1 || d.DeadLetter.Error != "no such order" {
				s.Errorf("listed %+v with %+v", d.Message, d.DeadLetter)
			}
		}
		if redriven, err := client.Redrive(s.Context(), s.topic, s.group()); listed != 1 || redriven != 1 || err != nil {
			s.Fatalf("listed %d and redrove %d, want 1 and 1: %v", listed, redriven, err)
		}
		s.start(present).do("Subscribe", s.member(false))
		s.audit()
	})
}

func TestStoredOrder(t *testing.T) {
	on(t, orderingBrokers, func(s *service) {
		old := s.start(released)
		s.createGroup(old, true)
		s.send(old, "Publish", keyed(40)...)
		old.do("Close", none)

		current := s.start(present)
		if err := current.rpc.Call("Peer.Subscribe", s.member(false), nil); err == nil {
			s.Fatal("the group is no longer known to be ordered")
		}
		s.send(current, "Publish", keyed(40)...)
		current.do("Subscribe", s.member(true))
		s.audit()
		s.auditOrder()
	})
}

func TestStoredBacklogOfATopicWithNoGroup(t *testing.T) {
	on(t, brokers, func(s *service) {
		old := s.start(released)
		s.send(old, "Publish", append(keyed(16), delayed(message("")))...)
		old.do("Close", none)

		current := s.start(present)
		s.send(current, "Publish", message(""))
		current.do("Subscribe", s.member(false))
		s.audit()
		s.auditTimestamps()
	})
}

func TestStoredTransactions(t *testing.T) {
	on(t, brokers, func(s *service) {
		old := s.start(released)
		s.createGroup(old, false)
		old.do("JoinProducers", s.producer(time.Hour))
		s.send(old, "Transact", append(undecided(), delayed(undecided()[0]),
			message("", peer.Outcome, "commit"), message("", peer.Outcome, "rollback"))...)
		old.do("Close", none)

		current := s.start(present)
		current.do("Subscribe", s.member(false))
		current.do("JoinProducers", s.producer(time.Second))
		s.audit()
	})
}
