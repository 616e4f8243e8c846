package testbroker

import (
	"os"
	"testing"
)

// Slow marks a test that waits out a broker's stock timing. Its name starts with
// TestSlow, and make test-slow runs it.
func Slow(t testing.TB) {
	t.Helper()
	if os.Getenv("MQ_TEST_SLOW") == "" {
		t.Skip("it takes minutes; make test-slow runs it")
	}
}
