package nats_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

const patience = time.Minute

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for began := time.Now(); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > patience {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func open(t *testing.T, url string, opts ...mq.Option) *mq.Client {
	t.Helper()
	c, err := mq.Open(t.Context(), url, opts...)
	must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// startCluster returns once the servers have a leader, and a URL that names them all.
func startCluster(t *testing.T) ([]*testbroker.NATSServer, string) {
	t.Helper()
	servers := testbroker.StartNATSCluster(t, testbroker.NATSOptions{})
	var hosts []string
	for _, server := range servers {
		hosts = append(hosts, server.Addr)
	}
	url := "nats://" + strings.Join(hosts, ",")
	c := open(t, url)
	eventually(t, "the cluster has a leader", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		return c.EnsureGroup(ctx, "first", "group") == nil
	})
	must(t, c.Close())
	return servers, url
}
