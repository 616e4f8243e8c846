package main

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nsqio/nsq/nsqd"

	"github.com/mq/mq"
	"github.com/mq/mq/bench/internal/contender"
	"github.com/mq/mq/internal/testbroker"
)

// server is a broker with certain settings.
type server string

const (
	memServer       server = "mem"
	nsqServer       server = "nsq"       // holds a whole run in memory
	stockNSQServer  server = "nsq-stock" // writes all but 10,000 messages to disk
	outboxServer    server = "outbox"    // nsqServer and PostgreSQL
	rabbitServer    server = "rabbit"
	rocketServer    server = "rocket"
	natsServer      server = "nats"
	kafkaServer     server = "kafka"
	wideKafkaServer server = "kafka-wide" // its topics get 24 partitions
	syncFlushServer server = "rocket-sync-flush"
	// RocketMQ 5.5.1 spins a thread whenever it is idle, once it has ended a transaction.
	txRocketServer  server = "rocket-transactions"
	farRocketServer server = "rocket-far" // advertises the address of a proxy
)

// route is a way to a server.
type route int

const (
	direct route = iota
	overTLS
	far // through addedLatency
)

const usualLatency = 2 * time.Millisecond

// addedLatency is set for each row, since they run one at a time.
var addedLatency atomic.Int64

// site is a server that is running.
type site struct {
	endpoints map[route]contender.Endpoint
	private   bool
}

func given(url string) site {
	return site{endpoints: map[route]contender.Endpoint{direct: {URL: url}}}
}

func (s server) start(t testbroker.T) site {
	at := site{endpoints: map[route]contender.Endpoint{}, private: true}
	ca := testbroker.NewCA(t)
	reach := func(plain, secure string) {
		at.endpoints[direct] = contender.Endpoint{URL: plain}
		at.endpoints[overTLS] = contender.Endpoint{URL: secure, CAFile: ca.File}
	}
	reachFar := func(addr string) {
		proxy := startProxy(t, "127.0.0.1:0", addr)
		at.endpoints[far] = contender.Endpoint{URL: strings.Replace(at.endpoints[direct].URL, addr, proxy, 1)}
	}
	switch s {
	case memServer:
		return given("mem://bench")
	case nsqServer, stockNSQServer, outboxServer:
		n := testbroker.StartNSQD(t, ca.SecureNSQD, func(o *nsqd.Options) {
			if s != stockNSQServer {
				o.MemQueueSize = 1_000_000
			}
		})
		url := n.URL + "?nsqd_http=http://" + n.HTTPAddr
		reach(url, url)
		reachFar(n.Addr)
		if s == outboxServer {
			at.endpoints[direct] = contender.Endpoint{URL: url, Database: testbroker.StartPostgres(t).URL}
		}
	case natsServer:
		n := testbroker.StartNATS(t, testbroker.NATSOptions{TLS: ca, Config: []string{"allow_non_tls: true"}})
		reach(n.URL, n.URL)
		reachFar(n.Addr)
	case kafkaServer, wideKafkaServer:
		// The 300 idle subscriptions take 7,000 partitions, and what a run leaves must go soon.
		c := testbroker.StartKafka(t, testbroker.KafkaOptions{FullSpeed: true, TLS: ca, Properties: []string{"log.segment.delete.delay.ms=1000"}})
		reach(c.URL, "kafka://"+c.TLSAddr)
		at.endpoints[far] = contender.Endpoint{URL: "kafka://" + startProxy(t, c.ProxyAddr, c.BehindProxy)}
		if s == wideKafkaServer {
			at.endpoints[direct] = contender.Endpoint{URL: c.URL + "?partitions=24"}
		}
	case rabbitServer:
		n := testbroker.StartRabbit(t, testbroker.RabbitOptions{TLS: ca})
		reach(n.URL, n.TLSURL)
		reachFar(n.Addr)
	case rocketServer, syncFlushServer, txRocketServer, farRocketServer:
		b := testbroker.BrokerOptions{DefaultTiming: true, BehindProxy: s == farRocketServer}
		// The stock client fails a send that a busy broker sheds, after 200 ms by default.
		b.Properties = []string{"waitTimeMillsInSendQueue=10000", "osPageCacheBusyTimeOutMills=10000"}
		if s == syncFlushServer {
			b.Properties = append(b.Properties, "flushDiskType=SYNC_FLUSH")
		}
		if s == txRocketServer { // a run waits for the stock client's lost commits to be asked about
			b.Properties = append(b.Properties, "transactionCheckInterval=10000")
		}
		c := testbroker.StartRocket(t, testbroker.RocketOptions{FullSpeed: true, TLS: ca, Brokers: []testbroker.BrokerOptions{b}})
		// A clean stop takes half a minute, to save data that nobody wants.
		t.Cleanup(func() { _ = c.Brokers[0].Kill() })
		reach(c.URL, c.URL)
		if b.BehindProxy {
			startProxy(t, c.Brokers[0].Advertised, c.Brokers[0].Addr)
			at.endpoints[far] = at.endpoints[direct]
		}
	}
	return at
}

func (at site) describe(ctx context.Context) (string, error) {
	client, err := mq.Open(ctx, at.endpoints[direct].URL)
	if err != nil {
		return "", err
	}
	caps := client.Capabilities()
	return strings.TrimSpace(caps.Broker + " " + caps.Version), client.Close()
}

// startProxy adds addedLatency to each round trip to target, and returns its own address.
func startProxy(t testbroker.T, listen, target string) string {
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		t.Fatalf("start a proxy: %v", err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go func() { _ = relay(client.(*net.TCPConn), target) }() // the client sees a failure for itself
		}
	}()
	return listener.Addr().String()
}

// relay delays one direction only, since a timer can be a millisecond late.
func relay(client *net.TCPConn, target string) error {
	conn, err := net.Dial("tcp", target)
	if err != nil {
		return errors.Join(err, client.Close())
	}
	broker := conn.(*net.TCPConn)
	type chunk struct {
		data []byte
		due  time.Time
	}
	line := make(chan chunk, 4096)
	go func() {
		defer close(line)
		buffer := make([]byte, 64<<10)
		for n, err := client.Read(buffer); err == nil; n, err = client.Read(buffer) {
			line <- chunk{append([]byte(nil), buffer[:n]...), time.Now().Add(time.Duration(addedLatency.Load()))}
		}
	}()
	go func() {
		for c := range line {
			time.Sleep(time.Until(c.due))
			_, _ = broker.Write(c.data) // the other direction notices a broken connection
		}
		_ = broker.CloseWrite()
	}()
	_, err = io.Copy(client, broker)
	return errors.Join(err, client.Close(), broker.Close())
}
