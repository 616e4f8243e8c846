package driverkit

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/mq/mq/driver"
)

// The URL keys that hold [Aliases].
const (
	KeyTopics = "topics"
	KeyGroups = "groups"
)

// Aliases let a program use what a broker already has under a name that
// [driver.CheckName] refuses. What a driver derives keeps the program's name.
// The zero value has none.
type Aliases struct {
	native, alias map[string]string
}

// ReadAliases reads a URL key of the form ALIAS:NATIVE,ALIAS:NATIVE. valid says
// whether the broker can have a name.
func ReadAliases(params driver.Params, key string, valid func(native string) bool) (Aliases, error) {
	a := Aliases{native: map[string]string{}, alias: map[string]string{}}
	for pair := range strings.SplitSeq(params.Text(key), ",") {
		alias, native, _ := strings.Cut(pair, ":")
		alias, native = strings.TrimSpace(alias), strings.TrimSpace(native)
		if alias == "" && native == "" {
			continue
		}
		if native == "" || !valid(native) {
			return a, fmt.Errorf("%w: URL key %s must list ALIAS:NAME, where the broker can have NAME; write # in it as %%23, and %% as %%25", driver.ErrInvalid, key)
		}
		if err := driver.CheckName("alias", alias); err != nil {
			return a, fmt.Errorf("URL key %s: %w", key, err)
		}
		if cmp.Or(a.native[alias], native) != native || cmp.Or(a.alias[native], alias) != alias {
			return a, fmt.Errorf("%w: URL key %s gives %q or its alias a second meaning", driver.ErrInvalid, key, native)
		}
		a.native[alias], a.alias[native] = native, alias
	}
	return a, nil
}

// Native returns the broker's name for one of the program's.
func (a Aliases) Native(name string) string { return cmp.Or(a.native[name], name) }

// Alias returns the program's name for one of the broker's. It is false for a name
// that an alias hides.
func (a Aliases) Alias(native string) (string, bool) {
	name := cmp.Or(a.alias[native], native)
	return name, a.Native(name) == native
}
