package driverkit_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

func readAliases(text string) (driverkit.Aliases, error) {
	return driverkit.ReadAliases(driver.Params{"topics": driver.NewSecret(text)}, "topics", func(name string) bool { return !strings.Contains(name, "!") })
}

func TestAliasesGoBothWays(t *testing.T) {
	aliases, err := readAliases(" dead : %DLQ%billing, live:t#ephemeral ,live:t#ephemeral, odd: \" a, b:\" ,")
	if err != nil {
		t.Fatal(err)
	}
	for alias, native := range map[string]string{"dead": "%DLQ%billing", "live": "t#ephemeral", "odd": " a, b:", "orders": "orders"} {
		if back, ok := aliases.Alias(native); aliases.Native(alias) != native || back != alias || !ok {
			t.Errorf("%q gives %q, and %q gives %q, %v", alias, aliases.Native(alias), native, back, ok)
		}
	}
	if _, ok := aliases.Alias("dead"); ok {
		t.Error("the broker's own topic dead is out of reach, yet it is listed")
	}
}

func TestAmbiguousAliasesAreRefused(t *testing.T) {
	for _, text := range []string{"a", "a:", ":b", "a b:c", "a:b!", "a:b,a:c", "a:c,b:c", `a:"b`, `a:"b"c`} {
		if _, err := readAliases(text); !errors.Is(err, driver.ErrInvalid) {
			t.Errorf("%q: %v", text, err)
		}
	}
}
