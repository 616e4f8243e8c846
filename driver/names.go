package driver

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
)

const (
	// MaxNameLength is the longest name of a topic or group, derived or not.
	MaxNameLength = 64

	// Marker is in every derived name and in no name that a user may choose.
	Marker = "__mq"

	hashBytes = 10
)

// CheckName reports whether a user may choose name. what says what it names.
func CheckName(what, name string) error {
	if err := checkSpelling(what, name); err != nil {
		return err
	}
	if strings.Contains(name, Marker) {
		return fmt.Errorf("%w: %s %q contains %q, which marks the library's own names", ErrInvalid, what, name, Marker)
	}
	return nil
}

// CheckDerivedName is [CheckName], but also accepts names of the given kind.
func CheckDerivedName(what, name, kind string) error {
	if KindOf(name) == kind {
		return checkSpelling(what, name)
	}
	return CheckName(what, name)
}

func checkSpelling(what, name string) error {
	if name == "" || len(name) > MaxNameLength {
		return fmt.Errorf("%w: %s name has %d bytes; it must have 1 to %d", ErrInvalid, what, len(name), MaxNameLength)
	}
	for _, c := range name {
		switch {
		case 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z', '0' <= c && c <= '9', c == '.', c == '_', c == '-':
		default:
			return fmt.Errorf("%w: %s %q contains %q; names are made of A-Z a-z 0-9 . _ -", ErrInvalid, what, name, c)
		}
	}
	return nil
}

// Derive returns the name of something that the library keeps for the named
// parts, such as "orders.billing__mq_dead". kind is a short lower-case word.
// Distinct arguments give distinct names, in the alphabet and length of
// [CheckName]: one that would be too long or ambiguous ends in a hash.
//
// Messages wait in brokers under these names, so the result must never change.
func Derive(kind string, parts ...string) string {
	readable, suffix := strings.Join(parts, "."), Marker+"_"+kind
	ambiguous := slices.ContainsFunc(parts, func(part string) bool {
		return strings.Contains(part, ".") || strings.Contains(part, Marker)
	})
	if !ambiguous && len(readable)+len(suffix) <= MaxNameLength {
		return readable + suffix
	}
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	suffix += "_" + hex.EncodeToString(sum[:hashBytes])
	readable, _, _ = strings.Cut(readable, Marker)
	return readable[:min(len(readable), MaxNameLength-len(suffix))] + suffix
}

// KindOf returns the kind that [Derive] was given, or "" for a user's name.
func KindOf(name string) string {
	_, rest, _ := strings.Cut(name, Marker+"_")
	kind, _, _ := strings.Cut(rest, "_")
	return kind
}
