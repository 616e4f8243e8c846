package rabbit

import (
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq/driver"
)

var update = flag.Bool("update", false, "add what is new to testdata/topology.golden")

func configOf(t *testing.T, query string) driver.Config {
	t.Helper()
	values, err := url.ParseQuery(query)
	if err != nil {
		t.Fatal(err)
	}
	cfg := driver.Config{Params: driver.Params{}}
	for key := range values {
		cfg.Params[key] = driver.NewSecret(values.Get(key))
	}
	return cfg
}

func TestTopologyNeverChanges(t *testing.T) {
	group := func(topic string, mode driver.Mode) driver.Intake {
		return driver.Intake{Address: driver.Address{Topic: topic, Group: "billing"}, Mode: mode}
	}
	var got strings.Builder
	seen := map[driver.Resource]bool{}
	for _, c := range []struct {
		query    string
		timeout  time.Duration
		receives []driver.Intake
	}{
		{"", 0, []driver.Intake{group("orders.eu", driver.Shared), group("amq.ledger", driver.Ordered), group("prices", driver.Private)}},
		{"queue_type=classic", time.Hour, []driver.Intake{group("clicks", driver.Shared)}},
		{
			"queues=jobs,mail:Mail Out&exchange=amq.topic&bindings=users:user.*", 0,
			[]driver.Intake{group("jobs", driver.Shared), group("mail", driver.Shared), group("users", driver.Shared)},
		},
	} {
		cfg := configOf(t, c.query)
		cfg.MessageTimeout = c.timeout
		s, err := parseSettings(cfg)
		if err != nil {
			t.Fatal(err)
		}
		usage := driver.Usage{Receives: c.receives, Publishes: []driver.Address{{Topic: c.receives[0].Topic}}, User: "o'app"}
		resources, err := (&conn{settings: s}).Plan(t.Context(), usage)
		if err != nil {
			t.Fatal(err)
		}
		fmt.Fprintf(&got, "# amqp://?%s\n", c.query)
		for _, r := range resources {
			rung := strings.Contains(r.Detail, "x-message-ttl") || strings.Contains(r.Name, "-> mq/delay1/")
			sample := !strings.HasPrefix(r.Name, "mq/delay1") || slices.ContainsFunc([]string{"/60d", "/2d", "/2h", "/2m", "/2s", "/50ms"},
				func(suffix string) bool { return strings.HasSuffix(r.Name, suffix) })
			if !seen[r] && (sample || !rung) {
				fmt.Fprintf(&got, "%s %s: %s\n", r.Kind, r.Name, r.Detail)
			}
			seen[r] = true
		}
	}
	marker, _ := (&layout{traits: new(driver.Config).TraitsOf}).modeMarker(group("orders", driver.Shared))
	heir, _ := heirMarker("mq/backlog/orders", "orders:billing")
	got.WriteString("# made by members\n")
	for _, r := range []driver.Resource{marker.describe(), heir.describe()} {
		fmt.Fprintf(&got, "%s %s: %s\n", r.Kind, r.Name, r.Detail)
	}
	const golden = "testdata/topology.golden"
	if *update {
		if err := os.WriteFile(golden, []byte(got.String()), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if want, err := os.ReadFile(golden); err != nil || got.String() != string(want) {
		t.Errorf("messages wait in brokers under the names and arguments in %s (%v), but they are now:\n%s", golden, err, &got)
	}
}

func TestBadKeysAreNamed(t *testing.T) {
	for query, key := range map[string]string{
		"queue_type=stream":           "queue_type",
		"max_message_size=16MB":       "max_message_size",
		"auth_mechanism=external":     "client certificate",
		"auth_mechanism=kerberos":     "auth_mechanism",
		"queues=legacy/jobs":          "TOPIC:NAME",
		"queues=jobs:a,jobs:b":        "twice",
		"queues=jobs:":                "queues",
		`queues=jobs:"a`:              "TOPIC:NAME",
		`topics=a:""`:                 "default exchange",
		"topics=a:b&queues=a":         "topics must not",
		"dead_letter_routing_key=a:b": "needs a dead_letter_exchange",
		`dead_letter_exchange=a:""`:   "needs a dead_letter_routing_key",
		"exchange=":                   "exchange",
		"bindings=users:user.*":       "exchange",
	} {
		if _, err := parseSettings(configOf(t, query)); !errors.Is(err, driver.ErrInvalid) || !strings.Contains(err.Error(), key) {
			t.Errorf("%s: got %v, want ErrInvalid about %s", query, err, key)
		}
	}
}

func TestDefaultAddresses(t *testing.T) {
	for want, cfg := range map[string]driver.Config{
		"[localhost:5672] /":     {},
		"[a:5671 [::1]:1] shop":  {Hosts: []string{"a", "[::1]:1"}, Path: "shop", TLS: &tls.Config{}},
		"[a:5672 [::1]:5672] /x": {Hosts: []string{"a", "[::1]"}, Path: "/x"},
	} {
		s, err := parseSettings(cfg)
		if err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(s.addresses, " ", s.vhost); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
