package nsq

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
)

func TestBrokerSideNamesNeverChange(t *testing.T) {
	s := &settings{Config: &driver.Config{Traits: stored.Traits}}
	long := strings.Repeat("t", 64)
	for group, want := range map[driver.Address][]queue{
		{Topic: "orders", Group: "billing"}:                  {{"orders", "billing"}, {"orders.billing__mq_retry", "billing"}},
		{Topic: "a.b", Group: "c"}:                           {{"a.b", "c"}, {"a.b.c__mq_retry_8b745bb4ec41bcac3a1a", "c"}},
		{Topic: "a", Group: "b.c"}:                           {{"a", "b.c"}, {"a.b.c__mq_retry_ad8a94abc87476f93837", "b.c"}},
		{Topic: long, Group: "g"}:                            {{long, "g"}, {long[:33] + "__mq_retry_b80c7e9792e36b840311", "g"}},
		{Topic: "orders.billing__mq_dead", Group: "readers"}: {{"orders.billing__mq_dead", "readers"}},
	} {
		if got := s.queuesOf(group); !slices.Equal(got, append(want, queue{backlogTopic(group.Topic), group.Group})) {
			t.Errorf("%v reads %v, want %v", group, got, want)
		}
	}
	if backlog := backlogTopic("orders"); backlog != "orders__mq_backlog" {
		t.Errorf("the backlog topic is %s", backlog)
	}
	if label := s.topicFor(driver.Address{Topic: "orders__mq_reply", Group: "me"}); label != "orders__mq_reply__mq_505078b0bed9509d#ephemeral" {
		t.Errorf("the label's topic is %s", label)
	}
}

func TestEphemeralNamesAreValidAndUnique(t *testing.T) {
	shape := regexp.MustCompile(`^g+__mq_[A-Z2-7]{16}#ephemeral$`)
	for _, label := range []string{"g", strings.Repeat("g", 64)} {
		if name := ephemeralName(label); !shape.MatchString(name) || !gonsq.IsValidChannelName(name) || name == ephemeralName(label) {
			t.Errorf("name %q", name)
		}
	}
}
