package testbroker

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"io"
	"log"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"

	"github.com/nsqio/nsq/nsqd"
	"github.com/nsqio/nsq/nsqlookupd"
)

// NSQD is an nsqd in a process of its own.
type NSQD struct {
	*Node
	URL      string // for mq.Open
	HTTPAddr string
}

// StartNSQD starts a private nsqd 1.3.0, with stock settings but for what
// configure changes. That sees the listening addresses already chosen, so it can
// put a fault proxy before TCPAddress and name it in BroadcastTCPPort.
//
//	testbroker.StartNSQD(t, lookupd.Register, ca.SecureNSQD, func(o *nsqd.Options) { o.MemQueueSize = 0 })
func StartNSQD(t T, configure ...func(*nsqd.Options)) *NSQD {
	t.Helper()
	n, err := newNSQD(private(t), configure...)
	check(t, err)
	startAll(t, n.Node)
	return n
}

func newNSQD(place placer, configure ...func(*nsqd.Options)) (*NSQD, error) {
	s, err := place("nsqd")
	if err != nil {
		return nil, err
	}
	o := nsqdOptions(s.dir)
	o.ID = int64(s.basePort / portsPerSite % 1024) // part of each message's ID
	o.TCPAddress, o.HTTPAddress, o.HTTPSAddress = s.addr(0), s.addr(1), s.addr(2)
	for _, f := range configure {
		f(o)
	}
	node, err := newNSQNode(s, "nsqd", o)
	return &NSQD{Node: node, URL: "nsq://" + o.TCPAddress, HTTPAddr: o.HTTPAddress}, err
}

func nsqdOptions(dir string) *nsqd.Options {
	o := nsqd.NewOptions()
	o.DataPath = dir
	o.BroadcastAddress = loopback
	return o
}

// Lookupd is an nsqlookupd. Addr is where nsqd registers; clients ask HTTPAddr.
type Lookupd struct {
	*Node
	HTTPAddr string
}

// StartLookupd starts a private nsqlookupd.
func StartLookupd(t T) *Lookupd {
	t.Helper()
	s, err := private(t)("nsqlookupd")
	check(t, err)
	o := nsqlookupd.NewOptions()
	o.TCPAddress, o.HTTPAddress, o.BroadcastAddress = s.addr(0), s.addr(1), loopback
	node, err := newNSQNode(s, "nsqlookupd", o)
	check(t, err)
	startAll(t, node)
	return &Lookupd{Node: node, HTTPAddr: o.HTTPAddress}
}

// Register is an option for [StartNSQD]. It makes that nsqd announce itself to l.
func (l *Lookupd) Register(o *nsqd.Options) {
	o.NSQLookupdTCPAddresses = append(o.NSQLookupdTCPAddresses, l.Addr)
}

// SecureNSQD is an option for [StartNSQD]. It makes that nsqd offer TLS;
// setting TLSRequired or TLSClientAuthPolicy as well makes it insist.
func (ca *CA) SecureNSQD(o *nsqd.Options) {
	o.TLSCert, o.TLSKey, o.TLSRootCAFile = ca.Server.CertFile, ca.Server.KeyFile, ca.File
}

func newNSQNode[O nsqd.Options | nsqlookupd.Options](s site, daemon string, options *O) (*Node, error) {
	program, err := buildNSQ()
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(options)
	if err != nil {
		return nil, err
	}
	return newNode(s, "TCP: listening on", program, daemon, s.path("options.json")), s.write("options.json", string(text))
}

// buildNSQ builds cmd/nsq apart from the calling program, whose race detector
// would slow the broker.
var buildNSQ = sync.OnceValues(func() (string, error) {
	dir, err := cached("nsq-1.3.0-"+fingerprint(nsqMain), func(dir string) error {
		cmd := exec.CommandContext(context.Background(), "go", "build", "-o", filepath.Join(dir, "nsq"), "./cmd/nsq")
		cmd.Dir = sourceDir()
		return run(cmd)
	})
	return filepath.Join(dir, "nsq"), err
})

//go:embed cmd/nsq/main.go
var nsqMain string

func sourceDir() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Dir(file)
}

var inProcessNSQD = sync.OnceValues(func() (url string, err error) {
	dir, remove, err := scratchDir("nsqd")
	if err != nil {
		return "", err
	}
	o := nsqdOptions(dir)
	o.TCPAddress, o.HTTPAddress, o.HTTPSAddress = loopback+":0", loopback+":0", ""
	o.Logger = log.New(io.Discard, "", 0)
	daemon, err := nsqd.New(o)
	if err != nil {
		return "", errors.Join(err, remove())
	}
	go func() {
		if err := errors.Join(daemon.Main(), remove()); err != nil {
			progressf("testbroker: the in-process nsqd stopped: %v", err)
		}
	}()
	return "nsq://" + daemon.RealTCPAddr().String(), nil
})
