// Package report keeps measurements, judges them against their targets, and
// draws the tables and the chart.
package report

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"slices"

	"github.com/mq/mq/bench/internal/work"
)

// Results holds the latest result of each row, by its name.
type Results map[string]Result

// Result is one row's interleaved runs.
type Result struct {
	Date    string `json:"date"`
	Machine string `json:"machine"`
	Broker  string `json:"broker"`
	// Entries has ours first.
	Entries []Entry `json:"entries"`
}

// Entry is one contender's runs.
type Entry struct {
	Name string `json:"name"`
	// Peer is false for ours, and for ours doing other work to compare with.
	Peer    bool          `json:"peer,omitempty"`
	Samples []work.Sample `json:"samples,omitempty"`
	// Error is why a run failed. None of the samples count then.
	Error string `json:"error,omitempty"`
}

// Load reads the results in a file, of which there are none if it is missing.
func Load(path string) (Results, error) {
	results := Results{}
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return results, nil
	}
	if err == nil {
		err = json.Unmarshal(text, &results)
	}
	return results, err
}

// Save puts one row's result in a file, and leaves the other rows as they are.
func Save(path, row string, result Result) error {
	results, err := Load(path)
	if err != nil {
		return err
	}
	results[row] = result
	text, err := json.MarshalIndent(results, "", "\t")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644)
}

// Metric is one of the figures in a sample.
type Metric struct {
	unit           string
	higherIsBetter bool
	of             func(work.Sample) float64
}

// The metrics.
var (
	Rate      = Metric{"msg/s", true, func(s work.Sample) float64 { return s.Rate }}
	P50       = Metric{"ms p50", false, func(s work.Sample) float64 { return s.P50 }}
	P99       = Metric{"ms p99", false, func(s work.Sample) float64 { return s.P99 }}
	CPU       = Metric{"µs CPU", false, func(s work.Sample) float64 { return s.CPU }}
	OtherCPU  = Metric{"µs other CPU", false, func(s work.Sample) float64 { return s.OtherCPU }}
	Allocs    = Metric{"allocations", false, func(s work.Sample) float64 { return s.Allocs }}
	Slowdown  = Metric{"× the ideal time", false, func(s work.Sample) float64 { return s.Slowdown }}
	Resident  = Metric{"MiB resident", false, func(s work.Sample) float64 { return s.Resident }}
	CoreShare = Metric{"% of a core", false, func(s work.Sample) float64 { return s.Load }}
)

// lead says how many times better ours is than theirs.
func (m Metric) lead(ours, theirs float64) float64 {
	if m.higherIsBetter {
		return ours / theirs
	}
	return theirs / ours
}

// spread returns the least, median and greatest. They are 0 if not measured.
func (e Entry) spread(m Metric) (least, median, greatest float64) {
	n := len(e.Samples)
	if n == 0 || e.Error != "" {
		return 0, 0, 0
	}
	values := make([]float64, n)
	for i, s := range e.Samples {
		values[i] = m.of(s)
	}
	slices.Sort(values)
	return values[0], (values[(n-1)/2] + values[n/2]) / 2, values[n-1]
}

func (e Entry) median(m Metric) float64 {
	_, median, _ := e.spread(m)
	return median
}

func (e Entry) irregular() (duplicates, early int64) {
	for _, s := range e.Samples {
		duplicates, early = duplicates+s.Duplicates, early+s.Early
	}
	return duplicates, early
}

// best returns the best of the named entries, or of all the peers if none is named.
func (r Result) best(m Metric, names []string) (best Entry, found bool) {
	for _, e := range r.Entries[1:] {
		eligible := slices.Contains(names, e.Name) || len(names) == 0 && e.Peer
		if eligible && e.median(m) > 0 && (!found || m.lead(e.median(m), best.median(m)) > 1) {
			best, found = e, true
		}
	}
	return best, found
}
