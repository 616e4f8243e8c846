package mq_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/mq/mq"
)

func TestBadURLNamesTheCauseAndShowsNoSecret(t *testing.T) {
	for raw, cause := range map[string]string{
		"":                               "scheme",
		"u:hunter2@h:5672":               "scheme",
		"MQ_URL=amqp://u:hunter2@h":      "scheme",
		"amqp://u:hunter2/x@h":           "%2F",
		"amqp://u:12?hunter2@h":          "%3F",
		"amqp://u:100%hunter2@h":         "%25",
		"amqp://u:hunter2":               "port",
		"amqp://h:99999":                 "port",
		"amqp://::1":                     "brackets",
		"nsq://a b":                      "commas",
		"nsq://h?auth_secret=a@hunter2":  "%40",
		"mem://x?heartbeat=hunter2":      "heartbeat must be a positive duration",
		"mem://x?heartbeat=10":           "with a unit",
		"mem://x?hartbeat=1s":            `did you mean "heartbeat"`,
		"mem://x?auth_secret=a&hunter2":  "unknown URL key",
		"mem://x?tls=false&tls_ca=a.pem": "asks for TLS",
		"mem://x?tls_ca=/no/such.pem":    "tls_ca",
		"rabbitmq://u:hunter2@h":         `amqp://, with import _ "github.com/mq/mq/rabbit"`,
		"nsq://h&auth_secret=hunter2":    "follows a ?",
		"mem://x?auth_secret:hunter2":    "key=value",
		"nqs://h":                        "nsq://",
	} {
		_, err := mq.Open(t.Context(), raw)
		if !errors.Is(err, mq.ErrInvalid) || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("Open(%q) = %v; want ErrInvalid naming %q, without the secret", raw, err, cause)
		}
	}
}
