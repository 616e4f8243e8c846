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
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/origin"
)

// linesInFlight is how far sending may run ahead of the oldest unanswered line.
const linesInFlight = 4096

// lineStream publishes lines without waiting for each confirm.
type lineStream struct {
	client       *mq.Client
	topic        string
	template     mq.Message
	keySeparator []byte
	graceCtx     context.Context

	sent      chan sentLine
	published atomic.Int64

	mu   sync.Mutex
	keys map[string]*keyLines // those with lines that are not confirmed
}

// keyLines are the lines of one key. The client keeps their order, and holds back
// the rest when one fails.
type keyLines struct {
	chain       origin.Chain
	unconfirmed int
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
		client: client, topic: topic, template: f.message, graceCtx: a.graceCtx,
		keySeparator: []byte(strings.ReplaceAll(f.keySeparator, `\t`, "\t")),
		sent:         make(chan sentLine, linesInFlight),
		keys:         map[string]*keyLines{},
	}
	stopProgress := func() {}
	if f.lines != "-" || !a.stdinIsTerminal {
		stopProgress = a.console.progress(func() string { return "Published " + plural(s.published.Load(), "message") })
	}

	collected := make(chan linesReport)
	go func() { collected <- s.collect(a.graceCtx, stopReading) }()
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
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// A refusal breaks the chain for the earlier lines that are still queued, too. So
	// a bad line stays off it, and Ctrl-C does not cut short a line's wait for room.
	publishing := ctx
	if msg.Key != "" {
		if msg.ID = mq.NewID(); s.acceptable(&msg) {
			publishing = origin.With(s.graceCtx, origin.Origin{ID: msg.ID, Generated: true, Chain: s.chainOf(msg.Key)})
		}
	}
	confirmation := s.client.PublishAsync(publishing, s.topic, msg)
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
	return confirmation, nil
}

func (s *lineStream) acceptable(msg *mq.Message) bool {
	stored := driver.Message{ID: msg.ID, Key: msg.Key, Tag: msg.Tag, Headers: msg.Headers, Body: msg.Body}
	return msg.Validate(s.topic) == nil && stored.Size() <= s.client.Capabilities().MaxMessageSize
}

// chainOf counts one more line of a key.
func (s *lineStream) chainOf(key string) *origin.Chain {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.keys[key] == nil {
		s.keys[key] = new(keyLines)
	}
	s.keys[key].unconfirmed++
	return &s.keys[key].chain
}

// noteConfirmed forgets a key with its last line, so that memory stays bounded.
func (s *lineStream) noteConfirmed(key string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if lines := s.keys[key]; lines != nil {
		if lines.unconfirmed--; lines.unconfirmed == 0 {
			delete(s.keys, key)
		}
	}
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
			s.noteConfirmed(line.key)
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
