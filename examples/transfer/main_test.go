package main

import (
	"io"
	"os"
	"strings"
	"testing"

	"github.com/mq/mq/internal/testbroker"
)

func TestMain(m *testing.M) {
	if os.Getenv(envBank) != "" {
		main()
		return
	}
	m.Run()
}

func TestEndsBalanced(t *testing.T) {
	// A short lease or session has nsqd, NATS and Kafka return what a killed bank held sooner.
	for broker, query := range map[testbroker.Name]string{testbroker.NSQ: "?msg_timeout=2s", testbroker.Rabbit: "", testbroker.Rocket: "", testbroker.NATS: "?msg_timeout=2s", testbroker.Kafka: "?session_timeout=6s"} {
		t.Run(string(broker), func(t *testing.T) {
			t.Parallel()
			var out strings.Builder
			if err := run(t.Context(), testbroker.URL(t, broker)+query, &out); err != nil {
				t.Fatalf("%v, after:\n%s", err, &out)
			}
			for text, want := range map[string]int{
				"kill -9 north": 3,
				"kill -9 south": 3,
				"north: paid 100 times, was paid 100 times, has 75200 cents":  1,
				"south: paid 100 times, was paid 100 times, has 124800 cents": 1,
				"balanced: 200000 cents": 1,
			} {
				if got := strings.Count(out.String(), text); got != want {
					t.Errorf("%q appears %d times, want %d, in:\n%s", text, got, want, &out)
				}
			}
		})
	}
}

func TestAsksForARealBroker(t *testing.T) {
	for _, url := range []string{"", "mem://bank", " MEM://bank\n"} {
		if err := run(t.Context(), url, io.Discard); err == nil || !strings.Contains(err.Error(), "set MQ_URL") {
			t.Errorf("with %q: %v", url, err)
		}
	}
}
