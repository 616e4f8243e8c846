package driver_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/mq/mq/driver"
)

func TestSecretSurvivesEveryVerb(t *testing.T) {
	cfg := driver.Config{Password: driver.NewSecret("hunter2"), Params: driver.Params{"k": driver.NewSecret("hunter2")}}
	hidden := struct{ cfg driver.Config }{cfg}
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%d"} {
		if shown := fmt.Sprintf(verb+verb, cfg, hidden); strings.Contains(shown, "hunter2") {
			t.Errorf("%s shows %s", verb, shown)
		}
	}
}

func TestWithPort(t *testing.T) {
	for host, want := range map[string]string{"h": "h:1", "h:2": "h:2", "[::1]": "[::1]:1", "[::1]:2": "[::1]:2"} {
		if got := driver.WithPort(host, 1); got != want {
			t.Errorf("WithPort(%q) = %q, want %q", host, got, want)
		}
	}
}

func TestParams(t *testing.T) {
	p := driver.Params{"flag": driver.NewSecret(""), "off": driver.NewSecret("NO"), "n": driver.NewSecret("9"), "kind": driver.NewSecret("Classic")}
	flag, err1 := p.Bool("flag", false)
	off, err2 := p.Bool("off", true)
	n, err3 := p.Int("n", 0, 1, 9)
	absent, err4 := p.Int("absent", 4, 1, 9)
	kind, err5 := p.Choice("kind", "quorum", "classic")
	if err := errors.Join(err1, err2, err3, err4, err5); err != nil || !flag || off || n != 9 || absent != 4 || kind != "classic" {
		t.Errorf("got %v %v %v %v %v, %v", flag, off, n, absent, kind, err)
	}
	if _, err := p.Int("n", 0, 1, 8); !errors.Is(err, driver.ErrInvalid) || !strings.Contains(err.Error(), "from 1 to 8") {
		t.Errorf("out of range: %v", err)
	}
}
