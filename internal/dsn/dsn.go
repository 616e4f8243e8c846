// Package dsn reads a broker's URL, and the keys that mean the same on every broker.
package dsn

import (
	"fmt"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/agnivade/levenshtein"

	"github.com/mq/mq/driver"
)

var schemePattern = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]*$`)

// Parse splits scheme://user:password@host,host/path?key=value&key=value.
// net/url will not do: it refuses a list of hosts, and its errors quote the URL.
// None here does, since a mistyped password may be anywhere in it.
func Parse(raw string) (driver.Config, error) {
	var cfg driver.Config
	scheme, rest, found := strings.Cut(unquote(raw), "://")
	if !found || !schemePattern.MatchString(scheme) {
		return cfg, badURL("must start with a scheme, as in mem://test, nsq://host, amqp://host or rocketmq://host")
	}
	cfg.Scheme = strings.ToLower(scheme)
	if inner, _, nested := strings.Cut(rest, "://"); nested && isWeb(inner) {
		return cfg, errWebURL
	}

	var err error
	if at := strings.LastIndexByte(rest, '@'); at >= 0 {
		if cfg.Username, cfg.Password, err = parseLogin(rest[:at]); err != nil {
			return cfg, err
		}
		rest = rest[at+1:]
	}
	rest, query, _ := strings.Cut(rest, "?")
	hosts, path, _ := strings.Cut(rest, "/")
	if cfg.Hosts, err = parseHosts(hosts); err != nil {
		return cfg, err
	}
	if cfg.Path, err = unescape("path", strings.TrimSpace(path)); err != nil {
		return cfg, err
	}
	cfg.Params, err = parseQuery(query)
	return cfg, err
}

// errWebURL is for what RocketMQ's own clients take in place of name servers.
var errWebURL = badURL("is a web address, and must be a broker's, as in nsq://host, amqp://host or rocketmq://host; " +
	"for RocketMQ's address server write rocketmq://?address_server=http://HOST/PATH")

func isWeb(scheme string) bool {
	return strings.EqualFold(scheme, "http") || strings.EqualFold(scheme, "https")
}

// unquote drops what an env file or a paste leaves around a value.
func unquote(s string) string {
	for {
		s = strings.TrimFunc(s, func(c rune) bool { return unicode.IsSpace(c) || c == '\uFEFF' })
		if len(s) < 2 || s[0] != s[len(s)-1] || !strings.ContainsRune("\"'`", rune(s[0])) {
			return s
		}
		s = s[1 : len(s)-1]
	}
}

func parseLogin(login string) (user string, password driver.Secret, err error) {
	// The @ might as well belong to the path or the query, and a wrong guess
	// would send a credential to the wrong host.
	if strings.ContainsAny(login, "/?") {
		return "", password, badURL("has / or ? before an @: in a password write them as %2F and %3F, and elsewhere write @ as %40")
	}
	user, secret, _ := strings.Cut(login, ":")
	if user, err = unescape("user name", user); err != nil {
		return "", password, err
	}
	secret, err = unescape("password", secret)
	return user, driver.NewSecret(secret), err
}

func parseHosts(list string) ([]string, error) {
	var hosts []string
	for host := range strings.FieldsFuncSeq(list, func(c rune) bool { return c == ',' || c == ';' }) {
		host = strings.TrimSpace(host)
		if strings.ContainsAny(host, "=&") {
			return nil, badURL("has = or & in a host; the first key follows a ?")
		}
		if strings.ContainsFunc(host, unicode.IsSpace) {
			return nil, badURL("has a space in a host; separate several hosts with commas")
		}
		if strings.Contains(host, ":") && !strings.HasSuffix(host, "]") {
			_, port, _ := net.SplitHostPort(host)
			if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
				return nil, badURL("has a port that is not a number from 1 to 65535 (an IPv6 address needs brackets, and a password an @ after it)")
			}
		}
		if host != "" && !slices.Contains(hosts, host) {
			hosts = append(hosts, host)
		}
	}
	return hosts, nil
}

// parseQuery joins the values of a repeated key with commas.
func parseQuery(query string) (driver.Params, error) {
	params := driver.Params{}
	for pair := range strings.SplitSeq(query, "&") {
		key, value, _ := strings.Cut(pair, "=")
		if key = NormalKey(key); key == "" && value == "" {
			continue
		}
		value, err := unescape("query", strings.TrimSpace(value))
		if err != nil {
			return nil, err
		}
		if earlier := params.Text(key); earlier != "" && earlier != value {
			value = earlier + "," + value
		}
		params[key] = driver.NewSecret(value)
	}
	return params, nil
}

// NormalKey spells a key as drivers do.
func NormalKey(key string) string {
	return strings.ReplaceAll(strings.ToLower(strings.TrimSpace(key)), "-", "_")
}

func unescape(part, s string) (string, error) {
	s, err := url.PathUnescape(s) // keeps +, which base64 secrets are full of
	if err != nil {
		return "", badURL("has a stray % in its " + part + "; write it as %25")
	}
	return s, nil
}

func badURL(problem string) error {
	return fmt.Errorf("%w: the URL %s", driver.ErrInvalid, problem)
}

var (
	keyPattern       = regexp.MustCompile(`^[a-z0-9_]+$`)
	secretKeyPattern = regexp.MustCompile(`secret|token|pass`)
)

// checkKeys refuses a key that nothing would read.
func checkKeys(params driver.Params, known []string) error {
	for key := range params {
		if slices.Contains(known, key) {
			continue
		}
		shown := strconv.Quote(key)
		if !keyPattern.MatchString(key) {
			shown = "(not shown; write key=value)"
		}
		for other := range params {
			// What looks like a key may be the tail of a secret with an & in it.
			if other != key && secretKeyPattern.MatchString(other) {
				shown = "(not shown; in a secret, write & as %26)"
			}
		}
		slices.Sort(known)
		return fmt.Errorf("%w: unknown URL key %s; did you mean %q? The keys are %s",
			driver.ErrInvalid, shown, Nearest(key, known), strings.Join(known, ", "))
	}
	return nil
}

// Nearest returns the choice that is most like word. Of equals, it takes one with the
// same letters, as two that were swapped count for two edits.
func Nearest(word string, choices []string) string {
	letters := func(s string) string { return string(slices.Sorted(slices.Values([]rune(s)))) }
	distance := func(choice string) int {
		return 2*levenshtein.ComputeDistance(word, choice) + min(1, levenshtein.ComputeDistance(letters(word), letters(choice)))
	}
	return slices.MinFunc(choices, func(a, b string) int { return distance(a) - distance(b) })
}
