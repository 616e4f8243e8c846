package wire

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/mq/mq/driver"
)

// Refusal is the text of an error frame. nsqd closes the connection after any
// that does not answer FIN, REQ or TOUCH.
type Refusal string

// Limit is one of the nsqd settings that IDENTIFY does not report.
type Limit int

// The limits, in bytes and in milliseconds.
const (
	MaxMsgSize Limit = iota
	MaxBodySize
	MaxReqTimeout
	Limits // how many there are
)

var limitPatterns = [Limits]*regexp.Regexp{
	MaxMsgSize:    regexp.MustCompile(`^E_BAD_MESSAGE \w+ message too big \d+ > (\d+)$`),
	MaxBodySize:   regexp.MustCompile(`^E_BAD_BODY MPUB body too big \d+ > (\d+)$`),
	MaxReqTimeout: regexp.MustCompile(`^E_INVALID DPUB timeout \d+ out of range 0-(\d+)$`),
}

func (r Refusal) Error() string { return fmt.Sprintf("nsqd answered %.200q", string(r)) }

// Code is the first word, such as E_BAD_TOPIC.
func (r Refusal) Code() string {
	code, _, _ := strings.Cut(string(r), " ")
	return code
}

// Limit returns the setting that the command ran into, if it did.
func (r Refusal) Limit() (limit Limit, value int64, ok bool) {
	for i, pattern := range limitPatterns {
		if match := pattern.FindStringSubmatch(string(r)); match != nil {
			value, err := strconv.ParseInt(match[1], 10, 64)
			return Limit(i), value, err == nil
		}
	}
	return 0, 0, false
}

// ChannelIsFull reports whether SUB found its channel at --max-channel-consumers.
func (r Refusal) ChannelIsFull() bool {
	return r.Code() == "E_TOO_MANY_CHANNEL_CONSUMERS" || // before 1.3
		r.Code() == "E_SUB_FAILED" && strings.Contains(string(r), "exceeds limit")
}

// Verdict is the driver error that says what became of the refused command.
func (r Refusal) Verdict() error {
	if _, _, exceeded := r.Limit(); exceeded {
		return driver.ErrTooLarge
	}
	switch r.Code() {
	case "E_UNAUTHORIZED", "E_AUTH_FIRST":
		return driver.ErrDenied
	case "E_BAD_TOPIC", "E_BAD_CHANNEL":
		return driver.ErrInvalid
	case "E_INVALID":
		if strings.HasSuffix(string(r), "(TLS required)") {
			return fmt.Errorf("%w without TLS; add tls=true to the URL", driver.ErrDenied)
		}
		return driver.ErrInvalid
	case "E_PUB_FAILED", "E_DPUB_FAILED", "E_SUB_FAILED",
		"E_AUTH_FAILED",               // its auth server may be down
		"E_BAD_MESSAGE", "E_BAD_BODY": // it gave up waiting for the rest
		return driver.ErrUnavailable
	default: // E_MPUB_FAILED may come after part of a batch was stored
		return driver.ErrUnconfirmed
	}
}

// Explained wraps both r and its Verdict.
func (r Refusal) Explained() error { return fmt.Errorf("%w: %w", r.Verdict(), r) }
