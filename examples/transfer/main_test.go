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
	for broker, setting := range map[testbroker.Name]string{
		testbroker.NSQ: "msg_timeout=2s", testbroker.NATS: "msg_timeout=2s", testbroker.Kafka: "session_timeout=6s",
		testbroker.Rabbit: "", testbroker.Rocket: "",
	} {
		t.Run(string(broker), func(t *testing.T) {
			t.Parallel()
			address, query, _ := strings.Cut(testbroker.URL(t, broker), "?")
			var out strings.Builder
			if err := run(t.Context(), address+"?"+strings.Trim(query+"&"+setting, "&"), &out); err != nil {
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
