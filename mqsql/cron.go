package mqsql

import (
	"errors"
	"strings"
	"time"

	"github.com/robfig/cron/v3"
)

const (
	maxCronSize = 700 // fits its column
	everyHour   = 1<<24 - 1
)

var cronParser = cron.NewParser(cron.SecondOptional | cron.Minute | cron.Hour | cron.Dom | cron.Month | cron.Dow | cron.Descriptor)

// normalCron names the zone, which the parser would take from each host.
func normalCron(expression string) string {
	expression = strings.Join(strings.Fields(expression), " ")
	if strings.HasPrefix(expression, "CRON_TZ=") || strings.HasPrefix(expression, "TZ=") {
		return expression
	}
	return "CRON_TZ=UTC " + expression
}

// nextOccurrence returns the first time of a normal expression that is later than after.
func nextOccurrence(expression string, after time.Time) (next time.Time, err error) {
	if len(expression) > maxCronSize {
		return next, errors.New("it is longer than 700 bytes")
	}
	schedule, err := cronParser.Parse(expression + " ") // it panics on a zone with no space after it
	if err != nil {
		return next, err
	}
	switch schedule := schedule.(type) {
	case cron.ConstantDelaySchedule:
		_, period, _ := strings.Cut(expression, "@every ")
		if asked, _ := time.ParseDuration(period); asked != schedule.Delay {
			return next, errors.New("@every takes a positive number of whole seconds")
		}
		next = after.Truncate(schedule.Delay).Add(schedule.Delay) // so that a late firing shifts no later one
	case *cron.SpecSchedule:
		if schedule.Hour&everyHour == everyHour {
			next = schedule.Next(after)
		} else {
			next = nextByWallClock(*schedule, after)
		}
	}
	if next.IsZero() {
		return next, errors.New("it names no time in the next five years")
	}
	return next, nil
}

// nextByWallClock fires each time of day once. The parser's own Next drops a time
// that a clock change skips, and doubles one that it repeats.
func nextByWallClock(schedule cron.SpecSchedule, after time.Time) time.Time {
	zone := schedule.Location
	schedule.Location = time.UTC
	for wall := schedule.Next(wallClock(after.In(zone))); !wall.IsZero(); wall = schedule.Next(wall) {
		next := time.Date(wall.Year(), wall.Month(), wall.Day(), wall.Hour(), wall.Minute(), wall.Second(), 0, zone)
		switch start, end := next.ZoneBounds(); wallClock(next).Compare(wall) { // a skipped time lands on either side of the change
		case -1:
			next = end
		case +1:
			next = start
		}
		if next.After(after) {
			return next
		}
	}
	return time.Time{}
}

// wallClock returns the time in UTC that reads as t does in its zone.
func wallClock(t time.Time) time.Time {
	_, offset := t.Zone()
	return t.UTC().Add(time.Duration(offset) * time.Second)
}
