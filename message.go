package mq

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/mq/mq/driver"
)

// The limits that hold on every broker.
const (
	// MaxFieldSize bounds the bytes of an ID, a key, a tag or a header's name.
	MaxFieldSize = 255
	// MaxHeadersSize bounds the bytes of a message's header names and values together.
	MaxHeadersSize = 16 << 10
	// MaxDelay is the longest delay: a year, leap years too.
	MaxDelay = 366 * 24 * time.Hour

	// reservedSize is kept free in every message for the headers that a
	// transaction and a dead letter add.
	reservedSize = 2 << 10
)

// NewID returns a random message ID, such as Publish gives a message without one.
func NewID() string {
	var random [16]byte
	binary.LittleEndian.PutUint64(random[:8], rand.Uint64())
	binary.LittleEndian.PutUint64(random[8:], rand.Uint64())
	var text [32]byte
	hex.Encode(text[:], random[:])
	return string(text[:])
}

// Validate returns the error that publishing m to topic would give on any broker.
// Only a broker's own size limit is left to check: see [Capabilities].
func (m *Message) Validate(topic string) error {
	return m.validate(topic, time.Now())
}

func (m *Message) validate(topic string, now time.Time) error {
	if err := cmp.Or(driver.CheckName("topic", topic), checkField("ID", m.ID), checkField("key", m.Key), checkField("tag", m.Tag)); err != nil {
		return err
	}
	if len(m.Headers) > 0 {
		if err := checkHeaders(m.Headers); err != nil {
			return err
		}
	}
	if m.DeliverAt.IsZero() {
		return checkDelay(m.Delay)
	}
	return cmp.Or(require(m.Delay == 0, "a message has Delay or DeliverAt, not both"), checkDelay(m.DeliverAt.Sub(now)))
}

func checkField(what, value string) error {
	if len(value) > MaxFieldSize {
		return fmt.Errorf("%w: the %s has %d bytes; the limit is %d", ErrTooLarge, what, len(value), MaxFieldSize)
	}
	if !utf8.ValidString(value) {
		return fmt.Errorf("%w: the %s is not valid UTF-8", ErrInvalid, what)
	}
	return nil
}

func checkHeaders(headers map[string]string) error {
	size := 0
	for name, value := range headers {
		if err := checkField("header name", name); err != nil {
			return err
		}
		switch {
		case name == "":
			return fmt.Errorf("%w: a header has no name", ErrInvalid)
		case reserved(name):
			return fmt.Errorf("%w: header %q: names that start with %q are the library's own", ErrInvalid, name, driver.ReservedPrefix)
		case !utf8.ValidString(value):
			return fmt.Errorf("%w: the value of header %q is not valid UTF-8", ErrInvalid, name)
		}
		size += len(name) + len(value)
	}
	if size > MaxHeadersSize {
		return fmt.Errorf("%w: the headers have %d bytes; the limit is %d (16 KiB)", ErrTooLarge, size, MaxHeadersSize)
	}
	return nil
}

func checkDelay(delay time.Duration) error {
	if delay > MaxDelay {
		return fmt.Errorf("%w: a delay of %v is over the limit of 1 year", ErrInvalid, delay)
	}
	return nil
}

func reserved(header string) bool { return strings.HasPrefix(header, driver.ReservedPrefix) }

func (c *Client) maxMessageSize() int { return c.caps.MaxSize - reservedSize }

// toWire checks msg and fills out, which shares only its body.
func (c *Client) toWire(topic string, msg *Message, now time.Time, out *driver.Outgoing) error {
	if err := msg.validate(topic, now); err != nil {
		return err
	}
	*out = driver.Outgoing{
		To:      driver.Address{Topic: topic},
		Message: driver.Message{ID: msg.ID, Key: msg.Key, Tag: msg.Tag, Headers: maps.Clone(msg.Headers), Body: msg.Body, Timestamp: now},
	}
	if msg.DeliverAt.After(now) {
		out.DueAt = msg.DeliverAt
	} else {
		out.DueAt = dueAfter(now, msg.Delay)
	}
	if size := out.Size(); size > c.maxMessageSize() {
		return c.tooLarge(size)
	}
	return nil
}

func (c *Client) tooLarge(size int) error {
	return fmt.Errorf("%w: the message has %d bytes; the limit on this %s broker is %d", ErrTooLarge, size, c.caps.Broker, c.maxMessageSize())
}

// dueAfter returns a DueAt, which is zero for no delay.
func dueAfter(now time.Time, delay time.Duration) time.Time {
	if delay <= 0 {
		return time.Time{}
	}
	return now.Add(delay)
}

// fromWire returns what a user sees of m, with the given body.
func fromWire(m *driver.Message, body []byte) Message {
	msg := Message{ID: m.ID, Key: m.Key, Tag: m.Tag, Body: body}
	if len(m.Headers) > 0 {
		msg.Headers = without(m.Headers, driver.ReservedPrefix)
	}
	return msg
}

// without returns a copy of headers less those with a prefix, or nil for none.
func without(headers map[string]string, prefix string) map[string]string {
	var rest map[string]string
	for name, value := range headers {
		if strings.HasPrefix(name, prefix) {
			continue
		}
		if rest == nil {
			rest = make(map[string]string, len(headers))
		}
		rest[name] = value
	}
	return rest
}

// with returns a copy of headers with more added.
func with(headers, more map[string]string) map[string]string {
	all := make(map[string]string, len(headers)+len(more))
	maps.Copy(all, headers)
	maps.Copy(all, more)
	return all
}
