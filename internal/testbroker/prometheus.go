package testbroker

import (
	"encoding/json"
	"fmt"
	"path/filepath"
)

// StartPrometheus starts a private Prometheus, which scrapes the targets, each a
// host and port, and evaluates a file of rules four times a second. Addr serves its
// HTTP API. Where none is installed, only make test fetches it.
func StartPrometheus(t T, ruleFile string, targets ...string) *Node {
	t.Helper()
	program := findProgram("prometheus")
	if program == "" {
		if !required() {
			t.Skipf("skipped: needs Prometheus: install it, or run `make test`")
		}
		dir, err := cached("prometheus", conda(t.Context(), "prometheus"))
		check(t, err)
		program = filepath.Join(dir, "bin", "prometheus")
	}
	ruleFile, err := filepath.Abs(ruleFile)
	check(t, err)
	targetList, err := json.Marshal(targets)
	check(t, err)
	s, err := private(t)("prometheus")
	check(t, err)
	check(t, s.write("prometheus.yml",
		"global: {scrape_interval: 1s, evaluation_interval: 250ms}",
		fmt.Sprintf("rule_files: [%q]", ruleFile),
		fmt.Sprintf("scrape_configs: [{job_name: mq, static_configs: [{targets: %s}]}]", targetList)))
	n := newNode(s, "Server is ready to receive web requests", program,
		"--config.file="+s.path("prometheus.yml"), "--storage.tsdb.path="+s.path("data"), "--web.listen-address="+s.addr(0))
	startAll(t, n)
	return n
}
