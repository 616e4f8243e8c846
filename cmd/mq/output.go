package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/mq/mq"
)

// steers reports whether a terminal would obey c instead of showing it.
func steers(c rune) bool {
	return unicode.IsControl(c) || c > unicode.MaxLatin1 && unicode.In(c, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// printable spells out what could steer a terminal, bar the characters in keep,
// and the bytes that are not UTF-8. Backslashes stay, so that JSON stays JSON.
func printable(text, keep string) string {
	if isPlainASCII(text) {
		return text
	}
	var out strings.Builder
	out.Grow(len(text))
	for len(text) > 0 {
		c, size := utf8.DecodeRuneInString(text)
		if c == utf8.RuneError && size == 1 || steers(c) && !strings.ContainsRune(keep, c) {
			quoted := strconv.QuoteToASCII(text[:size])
			out.WriteString(quoted[1 : len(quoted)-1])
		} else {
			out.WriteString(text[:size])
		}
		text = text[size:]
	}
	return out.String()
}

func isPlainASCII(text string) bool {
	for i := range len(text) {
		if text[i] < ' ' || text[i] > '~' {
			return false
		}
	}
	return true
}

func (a *app) print(text string) error { return a.write([]byte(text)) }

func (a *app) write(data []byte) error {
	_, err := a.stdout.Write(data)
	return outputError(err)
}

func (a *app) printJSON(value any) error {
	line, err := appendJSON(nil, value)
	if err != nil {
		return err
	}
	return a.write(line)
}

// appendJSON adds a line, escaping also the controls that encoding/json lets by.
func appendJSON(out []byte, value any) ([]byte, error) {
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return out, err
	}
	for _, c := range encoded.String() {
		if c != '\n' && steers(c) {
			out = fmt.Appendf(out, `\u%04x`, c)
		} else {
			out = utf8.AppendRune(out, c)
		}
	}
	return out, nil
}

// pageRows is how many rows of a listing are aligned together, and so held in memory.
const pageRows = 1000

// listing prints any number of items, as JSON or as a table.
type listing struct {
	app     *app
	heading []string
	rows    [][]string
	count   int
}

func (l *listing) add(value any, row ...string) error {
	if l.count++; l.app.json {
		return l.app.printJSON(value)
	}
	if l.rows = append(l.rows, row); len(l.rows) == pageRows {
		return l.flush()
	}
	return nil
}

func (l *listing) flush() error {
	rows := l.rows
	if l.rows = nil; len(rows) == 0 {
		return nil
	}
	return l.app.printTable(append([][]string{l.heading}, rows...))
}

// end prints the last page, or for people the note none.
func (l *listing) end(none string) error {
	if l.count == 0 && !l.app.json {
		l.app.console.say("%s", none)
	}
	return l.flush()
}

func shorten(text []byte, width int) string {
	start := fmt.Sprintf("%.*s", width, text) // counts characters
	if len(start) < len(text) {
		return start + "…"
	}
	return start
}

// cellWidth is how much of an error or a body a table shows.
const cellWidth = 48

func (a *app) printTable(rows [][]string) error {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = printable(cell, "")
		}
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	_ = table.Flush() // a Builder cannot fail
	return a.print(text.String())
}

// printResult writes a command's one result: value for scripts, or else rows.
func (a *app) printResult(value any, rows ...[]string) error {
	if a.json {
		return a.printJSON(value)
	}
	return a.printTable(rows)
}

// messageJSON has Body if that is UTF-8, and otherwise BodyBase64.
type messageJSON struct {
	ID         string            `json:"id"`
	Topic      string            `json:"topic"`
	Key        string            `json:"key,omitempty"`
	Tag        string            `json:"tag,omitempty"`
	Headers    map[string]string `json:"headers,omitempty"`
	Timestamp  time.Time         `json:"timestamp,omitzero"`
	ExpiresAt  time.Time         `json:"expires_at,omitzero"`
	Attempts   int               `json:"attempts"`
	DeadLetter *deadLetterJSON   `json:"dead_letter,omitempty"`
	Body       *string           `json:"body,omitempty"`
	BodyBase64 []byte            `json:"body_base64,omitempty"`
}

type deadLetterJSON struct {
	Topic    string    `json:"topic"`
	Group    string    `json:"group"`
	Error    string    `json:"error"`
	Attempts int       `json:"attempts"`
	At       time.Time `json:"at,omitzero"`
}

func toJSON(d *mq.Delivery) messageJSON {
	m := messageJSON{
		ID: d.ID, Topic: d.Topic, Key: d.Key, Tag: d.Tag, Headers: d.Headers,
		Timestamp: d.Timestamp.UTC(), ExpiresAt: d.ExpiresAt.UTC(), Attempts: d.Attempts, DeadLetter: (*deadLetterJSON)(d.DeadLetter),
	}
	if utf8.Valid(d.Body) {
		m.Body = new(string(d.Body))
	} else {
		m.BodyBase64 = d.Body
	}
	return m
}

// known returns nil for a count that the broker does not tell.
func known(count int64) *int64 {
	if count < 0 {
		return nil
	}
	return &count
}

func formatCount(count int64) string {
	if count < 0 {
		return "-"
	}
	return strconv.FormatInt(count, 10)
}

func formatAge(age time.Duration) string {
	if age < 0 {
		return "-"
	}
	return age.Round(time.Second).String()
}

func formatTime(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.Local().Format(time.RFC3339)
}

func milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

func plural[N int | int64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
