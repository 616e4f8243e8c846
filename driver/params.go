package driver

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Params are a URL's keys and values. Any value may be a credential, so none is
// shown, not even in an error. Each getter returns its fallback for a key that
// is absent, and [ErrInvalid] for a value that is not of its type.
type Params map[string]Secret

// Text returns the value of key, or "".
func (p Params) Text(key string) string { return p[key].Reveal() }

// List returns the comma-separated values of key.
func (p Params) List(key string) []string {
	return strings.FieldsFunc(p.Text(key), func(c rune) bool { return c == ',' || c == ' ' })
}

// Bool reads true, yes, on or 1 and their opposites, in any case. A key given
// without a value is true.
func (p Params) Bool(key string, fallback bool) (bool, error) {
	return parseParam(p, key, fallback, "true or false", func(text string) (bool, bool) {
		text = strings.ToLower(text)
		on := slices.Contains([]string{"", "true", "yes", "on", "1"}, text)
		return on, on || slices.Contains([]string{"false", "no", "off", "0"}, text)
	})
}

// Int reads a whole number from least to most.
func (p Params) Int(key string, fallback, least, most int) (int, error) {
	want := fmt.Sprintf("a whole number from %d to %d", least, most)
	return parseParam(p, key, fallback, want, func(text string) (int, bool) {
		n, err := strconv.Atoi(text)
		return n, err == nil && least <= n && n <= most
	})
}

// Duration reads a positive duration with its unit.
func (p Params) Duration(key string, fallback time.Duration) (time.Duration, error) {
	return parseParam(p, key, fallback, "a positive duration with a unit, such as 10s or 500ms", func(text string) (time.Duration, bool) {
		d, err := time.ParseDuration(strings.ToLower(text))
		return d, err == nil && d > 0
	})
}

// Choice reads one of the lower-case choices, in any case. The first is the fallback.
func (p Params) Choice(key string, choices ...string) (string, error) {
	return parseParam(p, key, choices[0], "one of "+strings.Join(choices, ", "), func(text string) (string, bool) {
		text = strings.ToLower(text)
		return text, slices.Contains(choices, text)
	})
}

func parseParam[T bool | int | string | time.Duration](p Params, key string, fallback T, want string, parse func(string) (T, bool)) (T, error) {
	text, given := p[key]
	if !given {
		return fallback, nil
	}
	value, ok := parse(text.Reveal())
	if !ok {
		return fallback, fmt.Errorf("%w: URL key %s must be %s", ErrInvalid, key, want)
	}
	return value, nil
}
