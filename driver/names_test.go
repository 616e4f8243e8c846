package driver_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/mq/mq/driver"
)

// Messages wait in brokers under these names, so they must never change.
func TestDerivedNamesAreStable(t *testing.T) {
	for want, got := range map[string]string{
		"orders.billing__mq_dead":                                          driver.Derive("dead", "orders", "billing"),
		"a.b.c__mq_dead_8b745bb4ec41bcac3a1a":                              driver.Derive("dead", "a.b", "c"),
		"ttttttttttttttttttttttttttttttttt__mq_retry_b80c7e9792e36b840311": driver.Derive("retry", strings.Repeat("t", 64), "g"),
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestDerivedNamesAreDistinctAndValid(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	pieces := []string{"a", "b", ".", "_", "__", "mq", "__mq_dead", strings.Repeat("x", 30)}
	part := func() (name string) {
		for range 1 + random.IntN(3) {
			name += pieces[random.IntN(len(pieces))]
		}
		return name
	}
	origins := map[string]string{}
	for range 20000 {
		kind, parts := []string{"dead", "tx", "txnotes"}[random.IntN(3)], []string{part(), part()}[:1+random.IntN(2)]
		name, origin := driver.Derive(kind, parts...), fmt.Sprintf("%s %q", kind, parts)
		if other, seen := origins[name]; seen && other != origin {
			t.Fatalf("%s and %s both give %q", origin, other, name)
		}
		origins[name] = origin
		if driver.KindOf(name) != kind || driver.CheckDerivedName("topic", name, kind) != nil || driver.CheckName("topic", name) == nil {
			t.Fatalf("%s gives %q, of kind %q", origin, name, driver.KindOf(name))
		}
	}
}

func TestCheckName(t *testing.T) {
	for _, name := range []string{"", "a b", "é", "a#ephemeral", "a__mq", strings.Repeat("a", 65)} {
		if err := driver.CheckName("topic", name); !errors.Is(err, driver.ErrInvalid) {
			t.Errorf("CheckName(%q) = %v", name, err)
		}
	}
	for _, name := range []string{"a", "A.z_0-9", "rabbit-mq_x", strings.Repeat("a", 64)} {
		if err := driver.CheckName("topic", name); err != nil {
			t.Errorf("CheckName(%q) = %v", name, err)
		}
	}
}
