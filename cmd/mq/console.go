package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// console is standard error, which notes, logs and a progress line share.
type console struct {
	out      io.Writer
	terminal bool

	mu      sync.Mutex
	showing bool // a progress line
}

const eraseLine = "\r\x1b[K"

func (c *console) Write(p []byte) (int, error) { return c.sharedWith(c.out).Write(p) }

// sharedWith returns out, which is the same terminal, with the progress line erased
// before each write.
func (c *console) sharedWith(out io.Writer) io.Writer { return sharedWriter{c, out} }

type sharedWriter struct {
	console *console
	out     io.Writer
}

func (w sharedWriter) Write(p []byte) (int, error) {
	w.console.mu.Lock()
	defer w.console.mu.Unlock()
	w.console.show("")
	return w.out.Write(p)
}

// say writes a note for people, which may quote a broker or a message.
func (c *console) say(format string, args ...any) {
	_, _ = fmt.Fprintln(c, printable(fmt.Sprintf(format, args...), "\n\t"))
}

// progress keeps status on a terminal's last line until stop is called. Work that
// ends quickly shows none.
func (c *console) progress(status func() string) (stop func()) {
	if !c.terminal {
		return func() {}
	}
	update := func(line string) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.show(line)
	}
	done := make(chan struct{})
	var ticking sync.WaitGroup
	ticking.Go(func() {
		defer update("")
		for start := time.Now(); ; {
			select {
			case <-time.After(250 * time.Millisecond):
				update(fmt.Sprintf("%s (%v)", status(), time.Since(start).Round(time.Second)))
			case <-done:
				return
			}
		}
	})
	return func() { close(done); ticking.Wait() }
}

func (c *console) show(line string) {
	if c.showing || line != "" {
		_, _ = io.WriteString(c.out, eraseLine+line)
	}
	c.showing = line != ""
}

// secretsIn hides whatever in args may be a URL with a login or a query. The
// library never shows the URL, but one typed in the wrong place comes back quoted
// as an unknown command, a bad flag or a bad topic.
func secretsIn(args []string) *strings.Replacer {
	longestFirst := slices.SortedFunc(slices.Values(args), func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, arg := range longestFirst {
		if _, rest, _ := strings.Cut(arg, ":"); strings.ContainsAny(rest, "@?") {
			quoted := strconv.Quote(":" + rest)
			pairs = append(pairs, ":"+rest, ":…", quoted[1:len(quoted)-1], ":…")
		}
	}
	return strings.NewReplacer(pairs...)
}

// redactor takes the secrets out of each write.
type redactor struct {
	out     io.Writer
	secrets *strings.Replacer
}

func (r redactor) Write(p []byte) (int, error) {
	if _, err := io.WriteString(r.out, r.secrets.Replace(string(p))); err != nil {
		return 0, err
	}
	return len(p), nil
}
