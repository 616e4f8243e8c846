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
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var out strings.Builder
		if err := run(ctx, url, &out); err != nil {
			t.Fatalf("%v\n%s", err, &out)
		}
		for _, line := range []string{
			"order-1: paid on attempt 1",
			"order-2: paid on attempt 3",
			"order-3: cancelled",
			"order-4: dead-lettered (not an order:",
			"outcome: 2 paid, 1 cancelled, 1 dead-lettered",
		} {
			if !strings.Contains(out.String(), line) {
				t.Errorf("no %q in:\n%s", line, &out)
			}
		}
	})
}
