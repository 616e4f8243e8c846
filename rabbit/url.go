package rabbit

import (
	"fmt"
	"strconv"

	"github.com/mq/mq/driver"
)

// nativeKeys are those of RabbitMQ's URI specification, and pika's, that mq has under
// another name or with a unit.
var nativeKeys = []struct{ native, ours, unit string }{
	{"heartbeat", "heartbeat", "s"},
	{"connection_timeout", "dial_timeout", "ms"},
	{"socket_timeout", "dial_timeout", "s"},
	{"cacertfile", "tls_ca", ""},
	{"certfile", "tls_cert", ""},
	{"keyfile", "tls_key", ""},
	{"server_name_indication", "tls_server_name", ""},
}

// refusedKeys are theirs too, or another broker's, with what to do instead.
var refusedKeys = map[string]string{
	"connection_attempts":        "use WithWaitForBroker; once open, the client reconnects for ever",
	"retry_delay":                "use WithWaitForBroker; once open, the client reconnects for ever",
	"blocked_connection_timeout": "give each publish a context with a deadline",
	"stack_timeout":              "write dial_timeout, with a unit",
	"groups":                     "a group on RabbitMQ is a queue, so write queues=TOPIC:NAME",
	"ssl_options":                "write tls_ca, tls_cert and tls_key",
	"password":                   "give a key that needs a password with WithTLS",
	"depth":                      "verify chains in your own way with WithTLS",
	"fail_if_no_peer_cert":       "leave it out, as the server's certificate is always required",
}

// Respell implements [driver.Respeller].
func (rabbitDriver) Respell(params driver.Params) error {
	for key, remedy := range refusedKeys {
		if _, given := params[key]; given {
			return fmt.Errorf("%w: the RabbitMQ adapter has no URL key %s; %s", driver.ErrInvalid, key, remedy)
		}
	}
	if _, err := params.Choice("verify", "verify_peer"); err != nil {
		return fmt.Errorf("%w, as mq always verifies the server; name its authority with tls_ca", err)
	}
	delete(params, "verify")
	for _, k := range nativeKeys {
		value, given := params[k.native]
		if !given {
			continue
		}
		delete(params, k.native)
		if _, both := params[k.ours]; both {
			return fmt.Errorf("%w: URL key %s means %s, which is set too", driver.ErrInvalid, k.native, k.ours)
		}
		switch number, err := strconv.ParseFloat(value.Reveal(), 64); {
		case err != nil || k.unit == "":
			params[k.ours] = value
		case number != 0: // which leaves the choice to the other side
			params[k.ours] = driver.NewSecret(value.Reveal() + k.unit)
		}
	}
	return nil
}
