package main

import (
	"bufio"
	"testing"

	"github.com/mq/mq"
)

func TestSubLosesNothingToAReaderThatReadsAhead(t *testing.T) {
	s := memShell(t).group(numbered(100)...)
	reader, writer := newPipe(t)
	defer func() { must(t, writer.Close()) }()
	_, wait := s.start(process{stdout: writer}, "sub", s.topic, "g")

	head := bufio.NewReader(reader)
	for range 3 {
		_, err := head.ReadString('\n')
		must(t, err)
	}
	must(t, reader.Close())
	wait().exits(exitBrokenPipe)
	equal(t, "left", s.stats(), mq.GroupStats{Group: "g", Ready: 97})
	firstAttempts(t, map[string]bool{}, s.take(97))
}

func TestSubLosesNothingToAReaderThatLeavesWithinABatch(t *testing.T) {
	const total, read = 6000, 4321
	s := memShell(t).group(numbered(total)...)
	reader, writer := newPipe(t)
	defer func() { must(t, writer.Close()) }()
	_, wait := s.start(process{stdout: writer}, "sub", s.topic, "g")

	seen, head := map[string]bool{}, bufio.NewScanner(reader)
	for len(seen) < read && head.Scan() {
		seen[head.Text()] = true
	}
	must(t, reader.Close())
	wait().exits(exitBrokenPipe)
	left := int(s.stats().Ready)
	equal(t, "at most a batch comes again", left < total-read+maxBatch, true)
	for _, m := range s.take(left) {
		equal(t, "attempts", m.Attempts, 1)
		seen[*m.Body] = true
	}
	equal(t, "messages", len(seen), total)
}
