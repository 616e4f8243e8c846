package rocket

import (
	"strings"
	"testing"
	"time"

	"github.com/mq/mq/rocket/internal/remoting"
)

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
		token, got, _ := strings.Cut(show(remoting.Properties(properties)), " ")
		if err != nil || got != c.want || !strings.HasPrefix(token, propertyHalf+"=") {
			t.Errorf("%v with %q: got %q and %q, %v; want a token and %q", c.wait, c.config, token, got, err, c.want)
		}
	}
}
