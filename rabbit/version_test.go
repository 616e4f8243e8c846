package rabbit

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq/driver"
)

func TestArgumentsByVersion(t *testing.T) {
	var got strings.Builder
	for _, version := range []string{"3.10.8", "3.12.13", "4.2.5", "4.2.6", "4.3.0", "4.3.5"} {
		for _, queueType := range []string{quorum, "classic"} {
			cfg := configOf(t, "queue_type="+queueType)
			cfg.MessageTimeout = time.Hour
			s, err := parseSettings(cfg)
			if err == nil {
				s.release, err = parseRelease("RabbitMQ", version)
			}
			if err != nil {
				t.Fatal(err)
			}
			group := driver.Intake{Address: driver.Address{Topic: "orders", Group: "billing"}, Mode: driver.Ordered}
			p, err := s.plan(driver.Usage{Receives: []driver.Intake{group, {Address: group.Address, Mode: driver.Private}}})
			if err != nil {
				t.Fatal(err)
			}
			fmt.Fprintf(&got, "# %s, %s\n", version, queueType)
			for _, r := range slices.Concat(p.resources, []resource{s.privateQueue("mq/private/orders/RANDOM")}) {
				if q, ok := r.(queue); ok {
					fmt.Fprintf(&got, "%s: %s\n", q.name, strings.TrimPrefix(q.describe().Detail, "durable, "))
				}
			}
			fmt.Fprintf(&got, "consumer: %v\n%s\n", s.consumerArgs(), p.grant("/", "app").Detail)
		}
	}
	const golden = "testdata/versions.golden"
	if *update {
		if err := os.WriteFile(golden, []byte(got.String()), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if want, err := os.ReadFile(golden); err != nil || got.String() != string(want) {
		t.Errorf("each version takes the arguments in %s (%v), but they are now:\n%s", golden, err, &got)
	}
}

func TestOtherServersAreRefused(t *testing.T) {
	for _, server := range [][2]string{{"LavinMQ", "2.4.0"}, {"qpid", "9.2.0"}, {"RabbitMQ", "3.9.29"}} {
		if _, err := parseRelease(server[0], server[1]); !errors.Is(err, driver.ErrUnsupported) || !strings.Contains(err.Error(), "3.10 or later") {
			t.Errorf("%s: got %v, want ErrUnsupported with the remedy", server, err)
		}
	}
	if r, err := parseRelease("Tanzu RabbitMQ", "tanzu+rabbitmq.v4.1.3-rc.1"); err != nil || r != (release{4, 1, 3}) {
		t.Errorf("got %v and %v, want 4.1.3", r, err)
	}
}
