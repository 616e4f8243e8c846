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
