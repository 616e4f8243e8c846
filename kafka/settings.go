package kafka

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const defaultPort = 9092

var (
	urlKeys = []string{"sasl", "partitions", "replicas", "compression", "session_timeout", "client_id", driverkit.KeyTopics, driverkit.KeyGroups}

	legalTopic = regexp.MustCompile(`^[a-zA-Z0-9._-]{1,249}$`)

	codecs = map[string]kgo.CompressionCodec{
		"none": kgo.NoCompression(), "gzip": kgo.GzipCompression(), "snappy": kgo.SnappyCompression(),
		"lz4": kgo.Lz4Compression(), "zstd": kgo.ZstdCompression(),
	}
)

// settings are what the URL says.
type settings struct {
	seeds          []string
	sasl           []sasl.Mechanism // none or one
	clientID       string
	partitions     int
	replicas       int // 0 for as many as the cluster allows
	compression    kgo.CompressionCodec
	sessionTimeout time.Duration

	topicAliases, groupAliases driverkit.Aliases
}

func readSettings(cfg *driver.Config) (s settings, err error) {
	if len(cfg.Hosts) == 0 || cfg.Path != "" {
		return s, fmt.Errorf("%w: a Kafka URL has one or more hosts and no path, as in kafka://localhost:9092", driver.ErrInvalid)
	}
	for _, host := range cfg.Hosts {
		s.seeds = append(s.seeds, driver.WithPort(host, defaultPort))
	}
	s.clientID = cmp.Or(cfg.Params.Text("client_id"), "mq")
	var errs [7]error
	var codec string
	s.sasl, errs[0] = readMechanism(cfg)
	s.partitions, errs[1] = cfg.Params.Int("partitions", 8, 1, 1024)
	s.replicas, errs[2] = cfg.Params.Int("replicas", 0, 1, 16)
	codec, errs[3] = cfg.Params.Choice("compression", "none", "gzip", "snappy", "lz4", "zstd")
	s.sessionTimeout, errs[4] = cfg.Params.Duration("session_timeout", 15*time.Second)
	s.topicAliases, errs[5] = driverkit.ReadAliases(cfg.Params, driverkit.KeyTopics, legalTopic.MatchString)
	s.groupAliases, errs[6] = driverkit.ReadAliases(cfg.Params, driverkit.KeyGroups, func(string) bool { return true })
	s.compression = codecs[codec]
	return s, cmp.Or(errs[:]...)
}

func readMechanism(cfg *driver.Config) ([]sasl.Mechanism, error) {
	name, err := cfg.Params.Choice("sasl", "plain", "scram-sha-256", "scram-sha-512", "oauthbearer")
	if _, asked := cfg.Params["sasl"]; cfg.Username == "" && cfg.Password.Reveal() == "" {
		if asked && err == nil {
			err = fmt.Errorf("%w: URL key sasl needs a user and a password, or a token as the password", driver.ErrInvalid)
		}
		return nil, err
	}
	scramLogin := func(ctx context.Context) (scram.Auth, error) {
		user, password, err := cfg.Login(ctx)
		return scram.Auth{User: user, Pass: password.Reveal()}, err
	}
	switch name {
	case "scram-sha-256":
		return []sasl.Mechanism{scram.Sha256(scramLogin)}, nil
	case "scram-sha-512":
		return []sasl.Mechanism{scram.Sha512(scramLogin)}, nil
	case "oauthbearer":
		return []sasl.Mechanism{oauth.Oauth(func(ctx context.Context) (oauth.Auth, error) {
			_, token, err := cfg.Login(ctx)
			return oauth.Auth{Token: token.Reveal()}, err
		})}, nil
	default:
		return []sasl.Mechanism{plain.Plain(func(ctx context.Context) (plain.Auth, error) {
			user, password, err := cfg.Login(ctx)
			return plain.Auth{User: user, Pass: password.Reveal()}, err
		})}, err
	}
}
