// Command bench times mq beside other clients, on real brokers. Run it with
// make bench; docs/performance.md has the method and the results.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/mq/mq/bench/internal/report"
	"github.com/mq/mq/bench/internal/work"
)

// childArg makes the program take the one measurement that its input describes.
const childArg = "child"

type options struct {
	rows, contenders   regexp.Regexp
	headline, list     bool
	rounds, longRounds int
	scale              float64
	urls               map[server]*string
	command, profiles  string
	results, page      string
}

func main() {
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		log.Fatal("bench: ", err)
	}
}

func run(ctx context.Context) error {
	if slices.Equal(os.Args[1:], []string{childArg}) {
		return child(ctx)
	}
	o, err := parseFlags()
	if err != nil {
		return err
	}
	if o.page != "" {
		return publish(o)
	}
	rows := slices.DeleteFunc(catalogue(), func(r row) bool { return !o.wants(r) })
	if len(rows) == 0 {
		return errors.New("no row matches; -list shows them, and the rocket4 rows need ROCKETMQ_VERSION=4.9.7")
	}
	if o.list {
		for _, r := range rows {
			fmt.Printf("%-30s %s\n", r.Name, r.Title)
		}
		return nil
	}
	return measureAll(ctx, o, rows)
}

func parseFlags() (*options, error) {
	o := &options{urls: map[server]*string{}}
	flag.TextVar(&o.rows, "rows", regexp.MustCompile(""), "run the rows whose names match this `regexp`")
	flag.BoolVar(&o.headline, "headline", false, "run only the headline rows")
	flag.BoolVar(&o.list, "list", false, "list the rows instead of running them")
	flag.TextVar(&o.contenders, "contenders", regexp.MustCompile(""), "run the contenders whose names match this `regexp`, and always mq; saves nothing")
	flag.IntVar(&o.rounds, "rounds", 3, "runs of each contender")
	flag.IntVar(&o.longRounds, "long-rounds", 1, "the same, in the rows of delays, 100 topics and memory")
	flag.Float64Var(&o.scale, "scale", 1, "multiply durations and counts by this; under 1 saves nothing")
	flag.StringVar(&o.profiles, "cpuprofile", "", "write profiles of mq's timed work into this `directory`; saves nothing")
	flag.StringVar(&o.results, "results", "bench/results.json", "the `file` in which results accumulate; empty saves nothing")
	flag.StringVar(&o.page, "report", "", "run nothing, and write the saved results into this `page` and its chart")
	flag.StringVar(&o.command, "mq", ".bin/mq", "the `program` that the command-line rows run")
	for _, s := range []server{nsqServer, rabbitServer, rocketServer, natsServer, kafkaServer} {
		o.urls[s] = flag.String(string(s), "", "use the broker at this `URL` instead of starting one")
	}
	flag.Parse()
	switch {
	case flag.NArg() > 0:
		return nil, fmt.Errorf("unexpected argument %q; pick rows with -rows", flag.Arg(0))
	case o.rounds < 1 || o.longRounds < 1 || !(o.scale > 0 && o.scale <= 20):
		return nil, errors.New("-rounds and -long-rounds must be 1 or more, and -scale above 0 and at most 20")
	}
	return o, nil
}

func (o *options) wants(r row) bool {
	if r.broker.isRocket && r.broker.isRocket4 != strings.HasPrefix(os.Getenv("ROCKETMQ_VERSION"), "4.") {
		return false
	}
	return o.rows.MatchString(r.Name) && (r.Headline || !o.headline)
}

// saves is false for a run that is partial, shortened or slowed by profiling.
func (o *options) saves() bool {
	return o.results != "" && o.scale >= 1 && o.profiles == "" && o.contenders.String() == ""
}

func publish(o *options) error {
	results, err := report.Load(o.results)
	if err != nil {
		return err
	}
	var rows []report.Row
	for _, r := range catalogue() {
		rows = append(rows, r.Row)
	}
	return report.Publish(o.page, rows, results)
}

// reply is a child's output.
type reply struct {
	Sample work.Sample
	Error  string
}

func child(ctx context.Context) error {
	var spec work.Spec
	if err := json.NewDecoder(os.Stdin).Decode(&spec); err != nil {
		return err
	}
	sample, err := work.Run(ctx, spec)
	out := reply{Sample: sample}
	if err != nil {
		out.Error = err.Error()
	}
	return json.NewEncoder(os.Stdout).Encode(out)
}
