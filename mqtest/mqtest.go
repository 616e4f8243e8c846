// Package mqtest helps to test handlers, and checks drivers.
//
// To test a handler alone, make a delivery with [NewDelivery] and pass both to
// [Handle]. To test a whole program, open mem:// under [testing/synctest].
//
// [Run] is the conformance suite. It holds a driver, and the broker behind it,
// to every promise that mq makes, with and without faults.
package mqtest

import (
	"os"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/mqtest/internal/tap"
)

// checksAtOnce is far above the number of cores, as checks mostly wait.
const checksAtOnce = 12

// check is one subtest. A name that starts with a number tests that promise.
type check struct {
	name string
	run  func(*trial)
}

// suite is one call of Run.
type suite struct {
	Broker
	test  string // the caller's name
	facts driver.Capabilities
}

// Run checks a driver against every promise that mq makes, in subtests such as
// Delay/15_NeverEarly. Where the broker lacks a capability, it checks that asking
// for it is [driver.ErrUnsupported]. Under -short it uses fewer messages and
// starts no server.
//
// Run ends by looking for leaked goroutines, so its test must not be parallel.
// It also runs that test again in child processes, to kill them. There Run acts
// as the victim, so the test should do nothing costly before calling it.
func Run(t *testing.T, b Broker) {
	s := &suite{Broker: b, test: t.Name()}
	if orders, isChild := os.LookupEnv(childVariable); isChild {
		s.runAsChild(t, orders)
		return
	}
	before := goleak.IgnoreCurrent()
	s.learnFacts(t)

	var alongside sync.WaitGroup
	for name, test := range s.Alongside {
		alongside.Go(func() { t.Run(name, test) })
	}

	slots := make(chan struct{}, checksAtOnce)
	var chapters sync.WaitGroup
	for name, checks := range map[string][]check{
		"Publish":      publishChecks,
		"Groups":       groupChecks,
		"Consume":      consumeChecks,
		"Delay":        delayChecks,
		"Transactions": transactionChecks,
		"Safety":       safetyChecks,
		"Modes":        modeChecks,
		"Operate":      operateChecks,
		"Guests":       guestChecks,
		"Isolation":    isolationChecks,
		"Sharing":      sharingChecks,
		"Faults":       faultChecks,
		"Departures":   departureChecks,
		"Crash":        crashChecks,
	} {
		chapters.Go(func() { t.Run(name, func(t *testing.T) { s.runTogether(t, checks, slots) }) })
	}
	chapters.Wait()
	t.Run("Server", s.runOnPrivateServer)
	alongside.Wait()

	expectNoGoroutines(t, before)

	// This comes last because a broker's stock client may leak.
	t.Run("Interop", func(t *testing.T) {
		s.run(t, check{"14_PlainMessageReachesTheHandler", plainMessageReachesTheHandler})
	})
}

// runTogether does without t.Parallel, which would allow one check for each core.
func (s *suite) runTogether(t *testing.T, checks []check, slots chan struct{}) {
	var running sync.WaitGroup
	for _, c := range checks {
		slots <- struct{}{}
		running.Go(func() {
			defer func() { <-slots }()
			s.run(t, c)
		})
	}
	running.Wait()
}

func (s *suite) run(t *testing.T, c check) {
	t.Run(c.name, func(t *testing.T) { c.run(newTrial(t, s)) })
}

// learnFacts reads the driver's own capabilities, which mq shows only in part.
func (s *suite) learnFacts(t *testing.T) {
	probe := newTrial(t, s)
	probe.shutDown(probe.openTapped(tap.Hooks{Capabilities: func(caps *driver.Capabilities) { s.facts = *caps }}))
}

// takeover is how long the broker may keep a vanished member's messages.
func (s *suite) takeover() time.Duration {
	if s.facts.Lease > 0 && s.MessageTimeout > 0 {
		return s.Limits.Takeover + s.MessageTimeout
	}
	return s.Limits.Takeover + s.facts.Lease
}

// serverGoroutines belong to a broker that runs inside the test's process.
var serverGoroutines = []string{
	"net/http.(*conn).serve",
	"net/http.(*connReader).backgroundRead",
	"github.com/nsqio/go-diskqueue.(*diskQueue).ioLoop",
	"github.com/nsqio/nsq/internal/protocol.TCPServer.func1",
	"github.com/nsqio/nsq/internal/util.(*WaitGroupWrapper).Wrap.func1",
	"github.com/nsqio/nsq/nsqd.(*NSQD).queueScanWorker",
	"github.com/nsqio/nsq/nsqd.(*protocolV2).messagePump",
}

func expectNoGoroutines(t *testing.T, before goleak.Option) {
	ignored := []goleak.Option{before}
	for _, function := range serverGoroutines {
		ignored = append(ignored, goleak.IgnoreAnyFunction(function))
	}
	// Find pauses between its own looks, for under a second in all.
	leaked := goleak.Find(ignored...)
	for began := time.Now(); leaked != nil && time.Since(began) < slack; {
		leaked = goleak.Find(ignored...)
	}
	if leaked != nil {
		t.Errorf("goroutines outlived their clients: %v", leaked)
	}
}
