package dsn

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/mq/mq/driver"
)

func describe(cfg driver.Config) string {
	var params []string
	for key := range cfg.Params {
		params = append(params, key+"="+cfg.Params.Text(key))
	}
	slices.Sort(params)
	return fmt.Sprintf("%s %q:%q %v %q %v", cfg.Scheme, cfg.Username, cfg.Password.Reveal(), cfg.Hosts, cfg.Path, params)
}

func TestParseURL(t *testing.T) {
	const plain = `amqp "u":"p" [h:5672] "v" [heartbeat=5s]`
	for raw, want := range map[string]string{
		"amqp://u:p@h:5672/v?heartbeat=5s":              plain,
		"  AMQP://u:p@h:5672/v?heartbeat=5s\r\n":        plain,
		`"amqp://u:p@h:5672/v?heartbeat=5s"`:            plain,
		"\uFEFF' amqp://u:p@h:5672/v?heartbeat=5s& '\n": plain,
		"amqp://u:p@h:5672/v? Heartbeat = 5s":           plain,
		"nsq://a:1, b ,[::1]:2,a:1,[::2]":               `nsq "":"" [a:1 b [::1]:2 [::2]] "" []`,
		"nsq://?lookupd=a&lookupd=b&auth-secret=x+y=":   `nsq "":"" [] "" [auth_secret=x+y= lookupd=a,b]`,
		"amqp://u:p@s:s#w!rd@h/%2F":                     `amqp "u":"p@s:s#w!rd" [h] "/" []`,
		"amqp://u%40x:a%2Fb%3F%25@h":                    `amqp "u@x":"a/b?%" [h] "" []`,
		"mem://TestX/case#01":                           `mem "":"" [TestX] "case#01" []`,
	} {
		cfg, err := Parse(raw)
		if got := describe(cfg); err != nil || got != want {
			t.Errorf("Parse(%q) = %s, %v; want %s", raw, got, err, want)
		}
	}
}

func TestMissingAdapterNamesItsImport(t *testing.T) {
	for scheme, pkg := range adapters {
		if err := unknownScheme(scheme); !strings.Contains(err.Error(), `import _ "github.com/mq/mq/`+pkg+`"`) {
			t.Errorf("%s: %v", scheme, err)
		}
	}
}

// checkPassword holds for any password: escaped it arrives whole, and unescaped
// it never leads to another host.
func checkPassword(t *testing.T, password string) {
	escaped := strings.ReplaceAll(url.QueryEscape(password), "+", "%20")
	cfg, err := Parse("amqp://user:" + escaped + "@host/v")
	if err != nil || cfg.Password.Reveal() != password {
		t.Fatalf("escaped %q: %s, %v", password, describe(cfg), err)
	}
	cfg, err = Parse("amqp://user:" + password + "@host/v")
	if err == nil && (!slices.Equal(cfg.Hosts, []string{"host"}) || cfg.Path != "v" || len(cfg.Params) > 0 ||
		!strings.Contains(password, "%") && cfg.Password.Reveal() != password) {
		t.Fatalf("unescaped %q: %s", password, describe(cfg))
	}
}

func TestAnyPassword(t *testing.T) {
	random, alphabet := rand.New(rand.NewPCG(1, 1)), []rune(`ab1:/?#@%&=+ ,;'"[]é`)
	for range 5000 {
		password := make([]rune, random.IntN(8))
		for i := range password {
			password[i] = alphabet[random.IntN(len(alphabet))]
		}
		checkPassword(t, string(password))
	}
}

func FuzzURL(f *testing.F) {
	f.Add("amqp://u:p@a:1,[::1]:2/v%2F?x=1&x=2")
	f.Add(` "NSQ://h?auth_secret=%zz" `)
	f.Fuzz(func(t *testing.T, text string) {
		checkPassword(t, text)
		cfg, err := Parse(text)
		if err != nil && !errors.Is(err, driver.ErrInvalid) {
			t.Fatalf("%v is not ErrInvalid", err)
		}
		if wrapped, wrappedErr := Parse(" " + text + "\r\n"); (err == nil) != (wrappedErr == nil) || describe(wrapped) != describe(cfg) {
			t.Fatalf("space around %q changes it", text)
		}
	})
}
