package rocket

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

// propertyTimerDelay is relative, so the broker's clock need not agree with ours.
const propertyTimerDelay = "TIMER_DELAY_MS"

// parseLevels reads a list such as "1s 5m 2h 1d" as far as the broker can.
func parseLevels(list string) []time.Duration {
	units := map[byte]time.Duration{'s': time.Second, 'm': time.Minute, 'h': time.Hour, 'd': 24 * time.Hour}
	var levels []time.Duration
	for level := range strings.FieldsSeq(list) {
		n, err := strconv.ParseUint(level[:len(level)-1], 10, 16)
		unit, known := units[level[len(level)-1]]
		if err != nil || !known {
			break
		}
		levels = append(levels, time.Duration(n)*unit)
	}
	return levels
}

// delayMargin is the shortest wait that the broker can time.
func (s *settings) delayMargin() time.Duration {
	if s.timer {
		return 0
	}
	if level := s.shortestLevel(); level > 0 {
		return s.levels[level-1]
	}
	return 0
}

// shortestLevel counts from 1, and is 0 if no level delays at all.
func (s *settings) shortestLevel() int {
	positive := slices.DeleteFunc(slices.Clone(s.levels), func(d time.Duration) bool { return d <= 0 })
	if len(positive) == 0 {
		return 0
	}
	return slices.Index(s.levels, slices.Min(positive)) + 1
}

// appendDelay appends the property that makes the broker hold a message for as
// much of wait as it can. mq sees to the rest: in memory if it is within margin,
// and otherwise by sending the message round again.
func (s *settings) appendDelay(properties []byte, wait, margin time.Duration) ([]byte, error) {
	properties = remoting.AppendProperty(properties, propertyHalf, strconv.FormatUint(rand.Uint64(), 36)) // see [recentSends]
	limit := min(wait, s.longestDelay)
	if s.timer {
		ms := (limit + time.Millisecond - 1).Milliseconds()
		return remoting.AppendProperty(properties, propertyTimerDelay, strconv.FormatInt(ms, 10)), nil
	}
	level, longest := 0, time.Duration(0)
	for i, d := range s.levels {
		if longest < d && d <= limit {
			level, longest = i+1, d
		}
	}
	if level == 0 && wait <= max(margin, time.Second) {
		return properties, nil
	}
	if level == 0 { // coarser than any broker at Open; late is better than a busy loop
		level = s.shortestLevel()
	}
	if level == 0 {
		return properties, fmt.Errorf("%w: the broker has neither a timer nor a messageDelayLevel", driver.ErrUnsupported)
	}
	return remoting.AppendProperty(properties, primitive.PropertyDelayTimeLevel, strconv.Itoa(level)), nil
}
