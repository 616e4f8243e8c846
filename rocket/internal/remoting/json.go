package remoting

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
)

// decodeJSON reads a header in JSON, in which RocketMQ 5 answers pulls and sends
// whatever the request's format.
func (c *Command) decodeJSON(header []byte) error {
	if quick := *c; quick.scanJSON(string(header)) {
		*c = quick
		return nil
	}
	return c.unmarshalJSON(header)
}

func (c *Command) unmarshalJSON(header []byte) error {
	var h struct {
		Code         *int
		Version      Version
		Opaque, Flag int32
		Remark       string
		ExtFields    map[string]string
	}
	if err := json.Unmarshal(header, &h); err != nil || h.Code == nil {
		return fmt.Errorf("%w: a header that is not RocketMQ's JSON", ErrMalformed)
	}
	c.Code, c.Version, c.opaque, c.flag, c.Remark = *h.Code, h.Version, h.Opaque, h.Flag, h.Remark
	for name, value := range h.ExtFields {
		c.Fields = append(c.Fields, Field{name, value})
	}
	return nil
}

// scanJSON reads the compact ASCII without escapes that nearly every header is,
// without reflection. It fails for anything else.
func (c *Command) scanJSON(header string) bool {
	s := scanner{rest: header}
	hasCode := false
	s.object(func(name string) {
		switch name {
		case "code":
			c.Code, hasCode = int(s.number()), true
		case "version":
			c.Version = Version(s.number())
		case "opaque":
			c.opaque = s.number()
		case "flag":
			c.flag = s.number()
		case "remark":
			c.Remark = s.text()
		case "language", "serializeTypeCurrentRPC":
			s.text()
		case "extFields":
			c.Fields = make([]Field, 0, 8)
			s.object(func(name string) { c.Fields = append(c.Fields, Field{name, s.text()}) })
		default:
			s.failed = true
		}
	})
	return hasCode && !s.failed && s.rest == ""
}

type scanner struct {
	rest   string
	failed bool
}

func (s *scanner) skip(token string) (found bool) {
	s.rest, found = strings.CutPrefix(s.rest, token)
	return found
}

func (s *scanner) expect(token string) { s.failed = !s.skip(token) || s.failed }

// object calls value, which must consume it, for each member.
func (s *scanner) object(value func(name string)) {
	if s.expect("{"); s.skip("}") {
		return
	}
	for more := true; more && !s.failed; more = s.skip(",") {
		name := s.text()
		s.expect(":")
		value(name)
	}
	s.expect("}")
}

func (s *scanner) text() string {
	s.expect(`"`)
	n := 0
	for n < len(s.rest) && ' ' <= s.rest[n] && s.rest[n] <= '~' && s.rest[n] != '"' && s.rest[n] != '\\' {
		n++
	}
	text := s.rest[:n]
	s.rest = s.rest[n:]
	s.expect(`"`)
	return text
}

func (s *scanner) number() int32 {
	end := max(strings.IndexAny(s.rest, ",}"), 0)
	n, err := strconv.ParseInt(s.rest[:end], 10, 32)
	s.rest, s.failed = s.rest[end:], s.failed || err != nil
	return int32(n)
}
