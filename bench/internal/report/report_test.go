package report

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mq/mq/bench/internal/work"
)

func entry(name string, peer bool, rates ...float64) Entry {
	e := Entry{Name: name, Peer: peer}
	for _, rate := range rates {
		e.Samples = append(e.Samples, work.Sample{Rate: rate, CPU: 1e6 / rate})
	}
	return e
}

func race() Result {
	return Result{Entries: []Entry{
		entry("mq", false, 90_000, 110_000, 100_000),
		entry("slow", true, 10_000),
		entry("quick", true, 50_001),
		entry("baseline", false, 400_000),
	}}
}

func TestTargets(t *testing.T) {
	broken := race()
	broken.Entries[0].Error = "1 of 9 messages never arrived"
	for _, c := range []struct {
		target Target
		result Result
		text   string
		met    bool
	}{
		{Times(2, Rate), race(), "2× quick: 1.99×", false},
		{Times(10, Rate, "slow"), race(), "10× slow: 10.00×", true},
		{Times(0.2, Rate, "baseline"), race(), "0.2× baseline: 0.25×", true},
		{Times(2, CPU, "slow"), race(), "2× less µs CPU than slow: 10.00×", true},
		{Times(1, Rate, "absent"), race(), "1× in msg/s: not measured", false},
		{Times(1, Rate), broken, "1× in msg/s: not measured", false},
		{Bound(8000, Rate), race(), "8,000 msg/s: 100,000", true},
		{Bound(6, CPU), race(), "6 µs CPU: 10", false},
		{Bound(64, Resident), race(), "64 MiB resident: –", false},
		{Within(1, CPU), race(), "within 1 µs CPU of quick: -10.00", true},
		{NeverEarly, broken, "none early: 0", false},
	} {
		if text, met := c.target(c.result); text != c.text || met != c.met {
			t.Errorf("got %q, %t; want %q, %t", text, met, c.text, c.met)
		}
	}
}

func TestARerunReplacesOnlyItsRow(t *testing.T) {
	dir := t.TempDir()
	file, page := filepath.Join(dir, "results.json"), filepath.Join(dir, "page.md")
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	must(os.WriteFile(page, []byte("above\n"+beginMarker+"stale\n"+endMarker+"\nbelow\n"), 0o644))
	must(Save(file, "kept", race()))
	must(Save(file, "rerun", Result{Entries: []Entry{entry("mq", false, 777)}}))
	must(Save(file, "rerun", Result{Entries: []Entry{entry("mq", false, 1234)}}))
	results, err := Load(file)
	must(err)
	must(Publish(page, []Row{
		{Name: "kept", Title: "A <race>", Headline: true, Metric: Rate, Targets: []Target{Times(3, Rate)}},
		{Name: "rerun", Title: "Alone", Metric: Rate},
		{Name: "never", Title: "Unmeasured", Metric: Rate},
	}, results))

	text, err := os.ReadFile(page)
	must(err)
	for part, want := range map[string]bool{
		"above\n": true, "\nbelow\n": true, "100,000 ±10%": true, "| Alone | 1,230 msg/s |": true,
		"| 100,000 msg/s | 50,000 (quick) | 2.00× | 3× quick: 1.99× ✗ |": true,
		"stale": false, "777": false, "Unmeasured": false,
	} {
		if strings.Contains(string(text), part) != want {
			t.Errorf("has %q: want %t in\n%s", part, want, text)
		}
	}
	svg, err := os.ReadFile(filepath.Join(dir, "page.svg"))
	must(err)
	var drawn struct {
		Bars []struct{} `xml:"g"`
	}
	must(xml.Unmarshal(svg, &drawn))
	if len(drawn.Bars) != 4 {
		t.Errorf("the chart has %d bars, want 4", len(drawn.Bars))
	}
}
