package rocket

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/rocket/internal/remoting"
)

// TestMixedCluster has a 4.9 broker whose levels have been changed beside a 5.x one.
func TestMixedCluster(t *testing.T) {
	t.Parallel()
	old := os.Getenv("ROCKETMQ_VERSION")
	if !strings.HasPrefix(old, "4.") {
		t.Skip("RocketMQ 4 listens on every interface, so it starts only with ROCKETMQ_VERSION=4.9.7")
	}
	url := testbroker.StartRocket(t, testbroker.RocketOptions{Version: "5.5.1", Brokers: []testbroker.BrokerOptions{
		{Version: old, Properties: []string{"messageDelayLevel=10m 3s 2s 1h"}}, {},
	}}).URL
	if caps := openDriver(t, testConfig(t, url)).Capabilities(); caps.Version != old || caps.DelayMargin != 2*time.Second {
		t.Fatalf("got %+v", caps)
	}
	c, topic := open(t, url), "orders"
	retriesAndBuries(t, c, topic, "first")

	got := subscribe(t, c, topic, "late", nil)
	var delays []time.Duration
	for i := range 64 { // in turn to each queue of both brokers
		delays = append(delays, time.Duration(i)*125*time.Millisecond)
	}
	t.Logf("at most %v late", delaysAreKept(t, c, topic, got, delays...))
	if got.distinct() != len(delays) {
		t.Errorf("the late group got %d messages, want %d", got.distinct(), len(delays))
	}
	_, err := c.Subscribe(t.Context(), topic, "late", mq.HandlerFunc(ignore), mq.WithOrdering())
	wantError(t, err, driver.ErrInvalid)
}

func TestDelayProperty(t *testing.T) {
	const timer, levels = "timerWheelEnable=true\n", "timerWheelEnable=false\n"
	for _, c := range []struct {
		config       string
		wait, margin time.Duration
		want         string
	}{
		{timer, 1500 * time.Microsecond, 0, "TIMER_DELAY_MS=2"},
		{timer + "fileReservedTime=72\ntimerMaxDelaySec=259200", 365 * 24 * time.Hour, 0, "TIMER_DELAY_MS=86400000"},
		{timer + "fileReservedTime=4", 3 * time.Hour, 0, "TIMER_DELAY_MS=7200000"},
		{timer + "timerMaxDelaySec=60", time.Hour, 0, "TIMER_DELAY_MS=60000"},
		{levels, 999 * time.Millisecond, time.Second, ""},
		{levels, 4999 * time.Millisecond, time.Second, "DELAY=1"},
		{levels, 5 * time.Second, time.Second, "DELAY=2"},
		{levels, 30 * 24 * time.Hour, time.Second, "DELAY=18"},
		{levels + "messageDelayLevel=1h 5s 3d 1m", 4 * 24 * time.Hour, 5 * time.Second, "DELAY=1"},
		{levels + "messageDelayLevel=1h 5s 3d 1m", 4 * time.Second, 5 * time.Second, ""},
		{levels + "messageDelayLevel=1h 5s 3d 1m", 4 * time.Second, 0, "DELAY=2"},
	} {
		s := defaultSettings
		s.apply(c.config)
		properties, err := s.appendDelay(nil, c.wait, c.margin)
		if got := show(remoting.Properties(properties)); err != nil || got != c.want {
			t.Errorf("%v with %q: got %q, %v; want %q", c.wait, c.config, got, err, c.want)
		}
	}
}
