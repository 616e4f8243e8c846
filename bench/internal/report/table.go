package report

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// The page's text outside these is left alone.
const (
	beginMarker = "<!-- results: begin -->\n"
	endMarker   = "<!-- results: end -->"
)

// Row is how a result is to be shown and judged.
type Row struct {
	Name, Title string
	Headline    bool
	Metric      Metric // what the row is about
	Targets     []Target
}

var (
	detailMetrics = []Metric{Rate, P50, P99, CPU, OtherCPU, Allocs, Resident}
	detailHeader  = []string{"Contender", "msg/s", "p50 ms", "p99 ms", "CPU µs", "Other CPU µs", "Allocations", "Resident MiB", "Notes"}
)

// details has a cell for each of detailHeader.
func (e Entry) details() []string {
	cells := []string{e.Name}
	for _, m := range detailMetrics {
		least, median, greatest := e.spread(m)
		cell := figure(median)
		if least != greatest {
			cell += fmt.Sprintf(" ±%.0f%%", (greatest-least)/(greatest+least)*100)
		}
		cells = append(cells, cell)
	}
	var notes []string
	if e.Error != "" {
		reason, _, _ := strings.Cut(e.Error, "\n")
		notes = append(notes, "failed: "+strings.ReplaceAll(reason, "|", "/"))
	}
	duplicates, early := e.irregular()
	if duplicates > 0 {
		notes = append(notes, fmt.Sprint(duplicates, " duplicates"))
	}
	if early > 0 {
		notes = append(notes, fmt.Sprint(early, " early"))
	}
	return append(cells, strings.Join(notes, ", "))
}

func (row Row) verdicts(r Result) (lines []string) {
	for _, target := range row.Targets {
		text, met := target(r)
		lines = append(lines, text+map[bool]string{true: " ✓", false: " ✗"}[met])
	}
	return lines
}

// summary has ours, the best peer, and our lead over it.
func (row Row) summary(r Result) (ours, peer, lead string) {
	median := r.Entries[0].median(row.Metric)
	ours, peer, lead = figure(median)+" "+row.Metric.unit, "–", "–"
	if r.Entries[0].Error != "" {
		ours = "failed"
	}
	if best, found := r.best(row.Metric, nil); found {
		peer = figure(best.median(row.Metric)) + " (" + best.Name + ")"
		if median > 0 {
			lead = fmt.Sprintf("%.2f×", row.Metric.lead(median, best.median(row.Metric)))
		}
	}
	return ours, peer, lead
}

// Print shows a result on a terminal.
func (row Row) Print(w io.Writer, r Result, took time.Duration) error {
	lines := []string{"", fmt.Sprintf("%s: %s (%.1f s)", row.Name, row.Title, took.Seconds()), strings.Join(detailHeader, "\t")}
	for _, e := range r.Entries {
		lines = append(lines, strings.Join(e.details(), "\t"))
	}
	if _, _, lead := row.summary(r); lead != "–" {
		lines = append(lines, "ratio to the best peer: "+lead)
	}
	for _, verdict := range row.verdicts(r) {
		lines = append(lines, "target "+verdict)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, err := io.WriteString(table, strings.Join(lines, "\n  ")+"\n")
	return errors.Join(err, table.Flush())
}

// Publish writes the tables between a page's markers, and beside it the chart and
// the page of every figure.
// Rows with no result are left out.
func Publish(page string, rows []Row, results Results) error {
	text, err := os.ReadFile(page)
	if err != nil {
		return err
	}
	before, rest, begins := strings.Cut(string(text), beginMarker)
	_, after, ends := strings.Cut(rest, endMarker)
	if !begins || !ends {
		return fmt.Errorf("%s lacks the lines %q and %q", page, beginMarker, endMarker)
	}
	rows = slices.DeleteFunc(slices.Clone(rows), func(row Row) bool { return len(results[row.Name].Entries) == 0 })
	if len(rows) == 0 {
		return errors.New("there are no results yet; run make bench")
	}
	chartFile := strings.TrimSuffix(page, filepath.Ext(page)) + ".svg"
	svg, err := chart(rows, results)
	if err != nil {
		return err
	}
	summary, figures := markdown(rows, results)
	body := fmt.Sprintf("\n![Throughput of mq and its peers in the headline rows](%s)\n", filepath.Base(chartFile)) + summary
	intro := fmt.Sprintf("# Every figure\n\nAll that `make bench` measured. [Performance](%s) has the summary and the method.\n", filepath.Base(page))
	return errors.Join(
		os.WriteFile(filepath.Join(filepath.Dir(page), "figures.md"), []byte(intro+figures), 0o644),
		os.WriteFile(chartFile, svg, 0o644),
		os.WriteFile(page, []byte(before+beginMarker+body+"\n"+endMarker+after), 0o644))
}

func markdown(rows []Row, results Results) (summary, figures string) {
	var headline, other, details, setups [][]string
	for _, row := range rows {
		r := results[row.Name]
		ours, peer, lead := row.summary(r)
		cells := []string{row.Title, ours, peer, lead, strings.Join(row.verdicts(r), "<br>")}
		if row.Headline {
			headline = append(headline, cells)
		} else {
			other = append(other, cells)
		}
		name := "`" + row.Name + "`"
		for _, e := range r.Entries {
			details = append(details, append([]string{name}, e.details()...))
			name = ""
		}
		setup := []string{r.Broker, r.Machine, r.Date}
		if !slices.ContainsFunc(setups, func(known []string) bool { return slices.Equal(known, setup) }) {
			setups = append(setups, setup)
		}
	}
	summaryHeader := []string{"Work", "mq", "Best peer", "Ratio", "Target: reached"}
	summary = section("Headline", summaryHeader, headline) + section("Other work", summaryHeader, other) +
		section("Hardware", []string{"Broker", "Machine", "Measured"}, setups)
	return summary, section("By row and contender", append([]string{"Row"}, detailHeader...), details)
}

func section(title string, header []string, rows [][]string) string {
	if len(rows) == 0 {
		return ""
	}
	lines := []string{"", "## " + title, ""}
	for _, cells := range append([][]string{header, slices.Repeat([]string{"---"}, len(header))}, rows...) {
		lines = append(lines, "| "+strings.Join(cells, " | ")+" |")
	}
	return strings.Join(lines, "\n") + "\n"
}
