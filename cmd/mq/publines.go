package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/mq/mq"
)

// linesInFlight is how far sending may run ahead of the oldest unanswered line.
const linesInFlight = 4096

// lineStream publishes lines without waiting for each confirm.
type lineStream struct {
	client       *mq.Client
	topic        string
	template     mq.Message
	keySeparator []byte

	sent      chan sentLine
	latest    sync.Map // key to the *mq.Confirmation of its last line, until that is confirmed
	published atomic.Int64
}

type sentLine struct {
	number       int
	key          string
	confirmation *mq.Confirmation
}

// linesReport accounts for every line: those before NextLine that it does not
// list were published or blank.
type linesReport struct {
	Published   int64 `json:"published"`
	Failed      spans `json:"failed_lines,omitempty"`
	Unconfirmed spans `json:"unconfirmed_lines,omitempty"`
	// NextLine is the first that was not sent, or 0 if the input was read to its end.
	NextLine int `json:"next_line,omitempty"`

	confirmed spans
	err       error // the first failure, or else the first doubt if there is one
}

func (a *app) pubLines(ctx context.Context, client *mq.Client, topic string, f *pubFlags) error {
	reading, stopReading := context.WithCancel(ctx)
	defer stopReading()
	input, err := a.open(reading, f.lines)
	if err != nil {
		return err
	}
	defer func() { _ = input.Close() }()
	s := &lineStream{
		client: client, topic: topic, template: f.message,
		keySeparator: []byte(strings.ReplaceAll(f.keySeparator, `\t`, "\t")),
		sent:         make(chan sentLine, linesInFlight),
	}
	stopProgress := func() {}
	if f.lines != "-" || !a.stdinIsTerminal {
		stopProgress = a.console.progress(func() string { return "Published " + plural(s.published.Load(), "message") })
	}

	collected := make(chan linesReport)
	go func() { collected <- s.collect(a.patient, stopReading) }()
	lines := newLineReader(input, f.fromLine, client.Capabilities())
	err = s.send(reading, lines)
	close(s.sent)
	report := <-collected
	stopProgress()

	if err != nil {
		report.NextLine = max(lines.number, f.fromLine)
		report.err = cmp.Or(report.err, fmt.Errorf("line %d: %w", report.NextLine, err))
	}
	err = a.printResult(report, []string{"Published " + plural(report.Published, "message") + "."})
	if report.err != nil {
		return fmt.Errorf("%w\n%v", report.err, &report)
	}
	return err
}

// send ends with the input, or returns why the reader's current line was not sent.
func (s *lineStream) send(ctx context.Context, lines *lineReader) error {
	for {
		line, err := lines.next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		msg := s.template
		if msg.Body = line; len(s.keySeparator) > 0 {
			key, body, found := bytes.Cut(line, s.keySeparator)
			if !found {
				return failure(exitRefused, "it has no %q to end its key", s.keySeparator)
			}
			msg.Key, msg.Body = string(key), body
		}
		confirmation, err := s.publish(ctx, msg)
		if err != nil {
			return err
		}
		s.sent <- sentLine{lines.number, msg.Key, confirmation}
	}
}

// publish returns an error only if msg certainly was not stored.
func (s *lineStream) publish(ctx context.Context, msg mq.Message) (*mq.Confirmation, error) {
	// Order holds only between messages of which one was confirmed before the next was sent.
	if earlier, pending := s.latest.Load(msg.Key); pending && earlier.(*mq.Confirmation).Wait(ctx) != nil {
		return nil, cmp.Or(ctx.Err(), errors.New("an earlier line with its key failed"))
	}
	confirmation := s.client.PublishAsync(ctx, s.topic, msg)
	select {
	case <-confirmation.Done(): // a bad message fails at once, so no later line gets out
		if err := confirmation.Wait(ctx); err != nil && !inDoubt(err) {
			if errors.Is(err, mq.ErrInvalid) { // the line's fault, not the command line's
				return nil, failure(exitRefused, "%v", err)
			}
			return nil, err
		}
	default:
	}
	if msg.Key != "" {
		s.latest.Store(msg.Key, confirmation)
	}
	return confirmation, nil
}

// inDoubt reports whether a failed message may have reached some or all groups.
func inDoubt(err error) bool {
	return errors.Is(err, mq.ErrUnconfirmed) || errors.Is(err, mq.ErrRejected)
}

// collect takes the results in the order of the lines, and calls stop on a failure.
func (s *lineStream) collect(ctx context.Context, stop func()) (report linesReport) {
	var previous *spans
	for line := range s.sent {
		outcome := &report.confirmed
		if err := line.confirmation.Wait(ctx); err == nil {
			report.Published = s.published.Add(1)
			s.latest.CompareAndDelete(line.key, line.confirmation)
		} else {
			stop()
			if outcome = &report.Failed; inDoubt(err) {
				outcome = &report.Unconfirmed
			}
			if report.err == nil || inDoubt(err) && !inDoubt(report.err) {
				report.err = fmt.Errorf("line %d: %w", line.number, err)
			}
		}
		if outcome != previous {
			*outcome, previous = append(*outcome, span{First: line.number}), outcome
		}
		(*outcome)[len(*outcome)-1].Last = line.number
	}
	return report
}

func (r *linesReport) String() string {
	text := "Published: " + cmp.Or(r.confirmed.String(), "no line") + "."
	if len(r.Unconfirmed) > 0 {
		text += "\nPerhaps published: " + r.Unconfirmed.String() + "."
	}
	var missing []string
	if len(r.Failed) > 0 {
		missing = append(missing, r.Failed.String())
	}
	if r.NextLine > 0 {
		missing = append(missing, fmt.Sprintf("line %d and all after it (resume with --from-line %[1]d)", r.NextLine))
	}
	if len(missing) > 0 {
		text += "\nNot published: " + strings.Join(missing, "; ") + "."
	}
	return text
}

// span is a run of lines with one outcome.
type span struct {
	First int `json:"first"`
	Last  int `json:"last"`
}

type spans []span

func (all spans) String() string {
	texts := make([]string, len(all))
	for i, s := range all {
		if texts[i] = fmt.Sprintf("lines %d-%d", s.First, s.Last); s.First == s.Last {
			texts[i] = fmt.Sprintf("line %d", s.First)
		}
	}
	return strings.Join(texts, ", ")
}
