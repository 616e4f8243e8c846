// Package contender puts mq and its peers behind one interface. Each is tuned
// for speed, but waits for the broker's confirm and acknowledges by hand.
package contender

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"time"
)

// Kind is a client library, used in a certain way.
type Kind string

// The contenders.
const (
	MQ                Kind = "mq"
	CLI               Kind = "mq command"
	Outbox            Kind = "mqsql"
	GoNSQ             Kind = "go-nsq"
	AMQP              Kind = "amqp091"
	TunedAMQP         Kind = "amqp091 tuned"
	Watermill         Kind = "Watermill"
	CDK               Kind = "Go CDK"
	Stock             Kind = "stock client"
	NATSGo            Kind = "nats.go"
	WatermillNATS     Kind = "Watermill NATS"
	FranzGo           Kind = "franz-go"
	WatermillKafka    Kind = "Watermill Kafka"
	GoChannel         Kind = "gochannel"
	BlockingGoChannel Kind = "gochannel blocking"
	MemPubSub         Kind = "mempubsub"
)

// Loader is the fastest kind that shares k's topology and format. It does the
// untimed work: filling a backlog, and counting what was published.
func (k Kind) Loader() Kind {
	switch k {
	case CLI, Outbox:
		return MQ
	case AMQP, Watermill, CDK:
		return TunedAMQP
	case WatermillNATS:
		return NATSGo
	case WatermillKafka:
		return FranzGo
	default:
		return k
	}
}

// group is the one consumer group of every topic.
const group = "bench"

// Endpoint says where a broker is.
type Endpoint struct {
	URL    string // as mq.Open takes it
	CAFile string // turns TLS on

	Database string // PostgreSQL's URL, for [Outbox]
}

// Config is what a client is to be tuned for.
type Config struct {
	Endpoint
	Name   string // unique to a run, and a part of all that it creates
	Topics []string

	Clients    int // that share the publishing; 0 is one
	Publishers int // goroutines that will publish
	Handlers   int
	InFlight   int // for each topic; 0 leaves it to the library

	SlowJobs      bool // each handler takes one message at a time
	Pooled        bool // a client that calls back on one goroutine passes messages to Handlers of them
	LowLatency    bool
	Ordered       bool
	Broadcast     bool
	Transactional bool // Publish prepares and commits
	Requests      bool // Publish awaits a reply, which Subscribe gives
	DeadLetter    bool // every message is rejected, and handled as a dead letter
	Quiet         bool // failures are part of the work, so the log is thrown away

	Command string // the program that [CLI] runs

	// Dial replaces mq's dialer.
	Dial func(ctx context.Context, network, address string) (net.Conn, error) `json:"-"`
}

// Message is what is published. Body may be reused once it is confirmed.
type Message struct {
	Key   string
	Body  []byte
	Delay time.Duration
}

// Handler finishes a message by returning true, and retries it at once otherwise.
type Handler func(body []byte) bool

// Client is what every contender can do.
type Client interface {
	// Declare creates the topics and their group.
	Declare(ctx context.Context) error
	// Publish returns once the broker has confirmed m.
	Publish(ctx context.Context, topic string, m Message) error
	// Subscribe hands the messages of every topic to h, until Close.
	Subscribe(ctx context.Context, h Handler) error
	Close() error
}

// Batcher is a Client that publishes many messages in a call.
type Batcher interface {
	PublishBatch(ctx context.Context, topic string, batch []Message) error
}

// Pipeliner is a Client that publishes without waiting.
type Pipeliner interface {
	PublishAsync(ctx context.Context, topic string, m Message, done func(error))
}

// Open connects a client of the given kind.
func Open(ctx context.Context, kind Kind, cfg Config) (Client, error) {
	if cfg.Clients > 1 {
		return openCrowd(ctx, kind, cfg)
	}
	switch kind {
	case MQ:
		return openMQ(ctx, cfg)
	case CLI:
		return &command{Config: cfg}, nil
	case Outbox:
		return openOutbox(ctx, cfg)
	case GoNSQ:
		return openGoNSQ(cfg)
	case AMQP:
		return openAMQP(cfg)
	case TunedAMQP:
		return openTunedAMQP(cfg)
	case Watermill:
		return openWatermill(cfg)
	case CDK:
		return openRabbitPubSub(cfg)
	case Stock:
		return openStock(cfg)
	case NATSGo:
		return openNATSGo(cfg)
	case WatermillNATS:
		return openWatermillNATS(cfg)
	case FranzGo:
		return openFranzGo(cfg)
	case WatermillKafka:
		return openWatermillKafka(cfg)
	case GoChannel, BlockingGoChannel:
		return openGoChannel(cfg, kind == BlockingGoChannel), nil
	case MemPubSub:
		return openMemPubSub(cfg), nil
	default:
		return nil, fmt.Errorf("no contender is called %q", kind)
	}
}

// tlsConfig is nil for plaintext.
func (e Endpoint) tlsConfig() (*tls.Config, error) {
	if e.CAFile == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(e.CAFile)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(pem)
	return &tls.Config{RootCAs: roots}, err
}
