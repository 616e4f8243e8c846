package main

import (
	"bufio"
	"bytes"
	"errors"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/mq/mq"
)

const byteOrderMark = "\uFEFF"

// lineReader gives the same lines however a text was saved, and holds one at a time.
type lineReader struct {
	scanner *bufio.Scanner
	caps    mq.Capabilities
	first   int // the number of the first line that is wanted
	number  int // of the line last returned, or that failed
}

func newLineReader(input io.Reader, first int, caps mq.Capabilities) *lineReader {
	buffered := bufio.NewReader(input)
	input = buffered
	// The decoder waits for three bytes, which would hold up a short first line.
	if start, err := buffered.Peek(1); err != nil || start[0] >= byteOrderMark[0] {
		input = transform.NewReader(buffered, unicode.BOMOverride(transform.Nop))
	}
	r := &lineReader{scanner: bufio.NewScanner(input), caps: caps, first: first}
	r.scanner.Buffer(make([]byte, 64<<10), caps.MaxMessageSize+len(byteOrderMark+"\r\n"))
	r.scanner.Split(r.split)
	return r
}

// split drops unwanted lines piece by piece, so that one can resume after an oversized line.
func (r *lineReader) split(data []byte, atEOF bool) (advance int, line []byte, err error) {
	for r.number+1 < r.first {
		end := bytes.IndexByte(data[advance:], '\n')
		if end < 0 {
			return len(data), nil, nil
		}
		advance += end + 1
		r.number++
	}
	size, line, err := bufio.ScanLines(data[advance:], atEOF)
	return advance + size, line, err
}

// next returns the next line that is not blank, valid until the next call, or io.EOF.
func (r *lineReader) next() ([]byte, error) {
	for {
		more, err := r.scanner.Scan(), r.scanner.Err()
		if !more && err == nil {
			return nil, io.EOF
		}
		r.number++
		// Files that were joined with cat have a mark at the start of each.
		line := bytes.TrimRight(bytes.TrimPrefix(r.scanner.Bytes(), []byte(byteOrderMark)), "\r")
		switch {
		case errors.Is(err, bufio.ErrTooLong):
			return nil, tooLarge("it", r.caps)
		case err != nil:
			return nil, err // and what was read may be only part of a line
		case bytes.IndexByte(line, 0) >= 0:
			return nil, failure(exitRefused, "it has a NUL byte: save text as UTF-8, or publish binary data with --file")
		case bytes.IndexByte(line, '\r') >= 0:
			return nil, failure(exitRefused, "it has a carriage return inside it: end lines with LF or CRLF, or publish the whole with --file")
		case len(bytes.TrimSpace(line)) > 0:
			return line, nil
		}
	}
}
