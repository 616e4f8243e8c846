package testbroker

import (
	"crypto/rand"
	"testing"
)

// Each runs test once on a fresh in-memory broker and once on each shared
// broker, in parallel. The caller imports the adapters.
func Each(t *testing.T, test func(t *testing.T, url string)) {
	t.Helper()
	t.Run("mem", func(t *testing.T) {
		t.Parallel()
		test(t, "mem://"+rand.Text())
	})
	for _, name := range []Name{NSQ, Rabbit, Rocket, NATS, Kafka} {
		t.Run(string(name), func(t *testing.T) {
			t.Parallel()
			test(t, URL(t, name))
		})
	}
}
