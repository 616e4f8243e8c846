// Package testbroker runs real brokers and databases for this module's tests,
// as local processes on loopback. It needs Linux or macOS.
//
// Most tests want the shared servers that scripts/brokers starts, and get them
// from [URL]. A test that disturbs its server, or needs other settings, starts
// a private one with [StartNSQD], [StartLookupd], [StartRabbit],
// [StartRabbitCluster], [StartRocket], [StartNATS], [StartKafka],
// [StartPostgres] or [StartMariaDB]. A
// private server has its own ports and data, and ends with its test, or with
// the process if that dies first. A program that is not a test uses [Run].
//
// Plain go test downloads nothing: a test that needs a server other than NSQ,
// shared or private, is skipped unless that server's MQ_TEST_* variable is set.
// With MQ_TEST_REQUIRE=1 it fails instead.
package testbroker

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
)

// Name is a kind of server, spelt as scripts/brokers takes it.
type Name string

// The servers that tests can ask for.
const (
	NSQ      Name = "nsq"
	Rabbit   Name = "rabbit"
	Rocket   Name = "rocket"
	NATS     Name = "nats"
	Kafka    Name = "kafka"
	Postgres Name = "postgres"
	MariaDB  Name = "mariadb"
)

// The administrator of every server that has accounts. The files in config/
// and docker-compose.yml repeat these.
const (
	User     = "mq"
	Password = "mq-test-password"
)

// Names lists every kind of server.
func Names() []Name { return []Name{NSQ, Rabbit, Rocket, NATS, Kafka, Postgres, MariaDB} }

// Variable is the environment variable that holds the shared server's URL.
func (n Name) Variable() string { return "MQ_TEST_" + strings.ToUpper(string(n)) }

// T owns private servers. It is the part of [testing.TB] that [Run] supplies too.
type T interface {
	Helper()
	Context() context.Context
	Cleanup(func())
	Failed() bool
	Logf(format string, args ...any)
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
}

// URL returns the address of a shared server: a URL for mq.Open or pgx, or a DSN
// for go-sql-driver/mysql. Other tests use it too, so names must be unique.
//
// Without a shared NSQ it returns an nsqd that runs inside this process until it
// exits; a leak check must ignore goroutines from github.com/nsqio/nsq.
func URL(t T, name Name) string {
	t.Helper()
	if url := os.Getenv(name.Variable()); url != "" {
		return url
	}
	if name == NSQ && !required() {
		url, err := inProcessNSQD()
		check(t, err)
		return url
	}
	missing(t, name)
	return ""
}

func required() bool { return os.Getenv("MQ_TEST_REQUIRE") == "1" }

// gate keeps plain go test from downloading or starting a heavy server.
func gate(t T, name Name) {
	t.Helper()
	if _, asked := t.(*program); !asked && os.Getenv(name.Variable()) == "" {
		missing(t, name)
	}
}

func missing(t T, name Name) {
	t.Helper()
	if !slices.Contains(Names(), name) {
		t.Fatalf("testbroker: no server is named %q; the names are %v", name, Names())
	}
	reason := fmt.Sprintf("needs %s, and %s is not set: run `make test`, or `scripts/brokers run %s -- go test ...`",
		name, name.Variable(), name)
	if required() {
		t.Fatalf("%s", reason)
	} else {
		t.Skipf("skipped: %s", reason)
	}
}

func check(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("testbroker: %v", err)
	}
}

// Run lets a program that is not a test start private servers, whatever the
// MQ_TEST_* variables say. The servers end when f returns. If one cannot start,
// f is abandoned and Run returns the reason. Only f's own goroutine may use t.
func Run(ctx context.Context, f func(t T) error) error {
	p := &program{ctx: ctx}
	done := make(chan struct{})
	go func() {
		defer close(done)
		p.err = f(p)
	}()
	<-done
	for _, cleanup := range slices.Backward(p.cleanups) {
		cleanup()
	}
	return p.err
}

type program struct {
	ctx      context.Context
	cleanups []func()
	err      error
}

func (p *program) Helper()                          {}
func (p *program) Context() context.Context         { return p.ctx }
func (p *program) Cleanup(f func())                 { p.cleanups = append(p.cleanups, f) }
func (p *program) Failed() bool                     { return p.err != nil }
func (p *program) Logf(format string, args ...any)  { progressf(format, args...) }
func (p *program) Skipf(format string, args ...any) { p.Fatalf(format, args...) }

func (p *program) Fatalf(format string, args ...any) {
	p.err = fmt.Errorf(format, args...)
	runtime.Goexit()
}

func progressf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }
