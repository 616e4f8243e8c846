package main

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq/internal/testbroker"
)

func TestSameOutcomeOnEveryBroker(t *testing.T) {
	testbroker.Each(t, func(t *testing.T, url string) {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
		defer cancel()
		var out strings.Builder
		if err := run(ctx, url, &out); err != nil {
			t.Fatalf("%v\n%s", err, &out)
		}
		if got := out.String(); strings.Count(got, "4. checked back") != 1 ||
			!strings.Contains(got, "order-3: 4. checked back; the database says commit") ||
			!strings.HasSuffix(got, "outcome: shipped [order-1 order-3]\n") {
			t.Errorf("want order-1 committed, and order-3 alone checked back:\n%s", got)
		}
	})
}
