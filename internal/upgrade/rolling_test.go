package upgrade

import (
	"testing"
	"time"

	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/internal/upgrade/peer"
)

// roll takes a group from the released version to the present one and back again,
// while publishers of both take turns at the same keys.
func (s *service) roll(ordered bool) {
	publishers := []*process{s.start(released), s.start(present)}
	traffic := func() {
		for _, p := range publishers {
			msgs := keyed(8)
			msgs[len(s.sent)/8%8].Headers[peer.RetryAfter] = "200ms"
			s.send(p, "Publish", msgs...)
		}
	}
	serve := func(member *process) {
		s.until("a "+string(member.version)+" member works", func() bool {
			traffic()
			time.Sleep(100 * time.Millisecond)
			return s.hasFinishedAny(member)
		})
	}

	leaving := s.start(released)
	leaving.do("Subscribe", s.member(ordered))
	serve(leaving)
	for _, v := range []version{present, released} {
		joining := s.start(v)
		joining.do("Subscribe", s.member(ordered))
		if !ordered { // an ordered group's newcomer may stand by
			serve(joining)
		}
		traffic()
		s.awaitAll()
		traffic()
		leaving.do("Close", none)
		serve(joining)
		leaving = joining
	}
	s.audit()
}

func TestRollingSharedGroup(t *testing.T) {
	on(t, brokers, func(s *service) { s.roll(false) })
}

func TestRollingOrderedGroup(t *testing.T) {
	on(t, orderingBrokers, func(s *service) {
		s.roll(true)
		s.auditOrder()
	})
}

func TestReleasedMemberJoinsANewOrderedGroup(t *testing.T) {
	on(t, []testbroker.Name{testbroker.Rabbit}, func(s *service) {
		for _, v := range []version{present, released} {
			member := s.start(v)
			member.do("Subscribe", s.member(true))
			s.send(member, "Publish", keyed(8)...)
			s.awaitAll()
			if v == present {
				member.do("Close", none)
			}
		}
		s.audit()
		s.auditOrder()
	})
}

func TestRollingProducerGroup(t *testing.T) {
	on(t, brokers, func(s *service) {
		s.start(present).do("Subscribe", s.member(false))
		leaving := s.start(released)
		leaving.do("JoinProducers", s.producer(2*time.Second))
		for _, v := range []version{present, released} {
			joining := s.start(v)
			joining.do("JoinProducers", s.producer(2*time.Second))
			for _, p := range []*process{joining, leaving} {
				s.send(p, "Transact", append(undecided(), message("", peer.Outcome, "commit"), message("", peer.Outcome, "rollback"))...)
			}
			s.awaitAll()

			// These are left to the other version alone.
			s.send(leaving, "Transact", undecided()...)
			leaving.do("Close", none)
			s.awaitAll()
			leaving = joining
		}
		s.audit()
	})
}
