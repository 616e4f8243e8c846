package driverkit

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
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
	pairs, ok := SplitPairs(params.Text(key))
	if !ok || slices.ContainsFunc(pairs, func(p Pair) bool { return p.Value == "" || !valid(p.Value) }) {
		return a, fmt.Errorf("%w: URL key %s must list ALIAS:NAME, where the broker can have NAME; write # in it as %%23, and %% as %%25", driver.ErrInvalid, key)
	}
	for _, p := range pairs {
		alias, native := p.Name, p.Value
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

// Pair is one entry of a list such as NAME:VALUE,NAME:VALUE.
type Pair struct {
	Name, Value string
	// Alone says that the name had no colon after it.
	Alone bool
}

// SplitPairs reads such a list. A value that is empty, has a comma or has a space at
// either end is written in double quotes, as in Go. It is false for a list that is malformed.
func SplitPairs(list string) (pairs []Pair, ok bool) {
	for list != "" {
		entry, rest, _ := strings.Cut(list, ",")
		name, value, paired := strings.Cut(entry, ":")
		p := Pair{strings.TrimSpace(name), strings.TrimSpace(value), !paired}
		if strings.HasPrefix(p.Value, `"`) {
			rest = strings.TrimSpace(list[len(name)+1:])
			quoted, err := strconv.QuotedPrefix(rest)
			after, others, _ := strings.Cut(rest[len(quoted):], ",")
			if err != nil || strings.TrimSpace(after) != "" {
				return nil, false
			}
			p.Value, _ = strconv.Unquote(quoted)
			rest = others
		} else if paired && p.Value == "" {
			return nil, false
		}
		if list = rest; paired || p.Name != "" {
			pairs = append(pairs, p)
		}
	}
	return pairs, true
}
