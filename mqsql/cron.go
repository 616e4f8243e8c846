package mqsql

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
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

var (
	cronStep      = regexp.MustCompile(`/(\d+)`)
	sundayAsSeven = regexp.MustCompile(`(?i)^(?:7|7-7|([1-6]|mon|tue|wed|thu|fri|sat)-(?:7|sun))$`)
)

// parseCron reads a normal expression. It adds Sunday as the end of the week, which
// crontab has, and refuses what the parser would take to mean something else.
func parseCron(expression string) (cron.Schedule, error) {
	zone, rest, _ := strings.Cut(expression, " ")
	if _, name, _ := strings.Cut(zone, "="); name == "" || name == "Local" {
		return nil, errors.New("its zone needs a name that means the same on every host, such as Europe/Berlin")
	}
	fields := strings.Fields(rest)
	if len(fields) == 5 || len(fields) == 6 {
		for i, values := range []int{60, 60, 24, 31, 12, 7}[6-len(fields):] {
			for _, found := range cronStep.FindAllStringSubmatch(fields[i], -1) {
				if step, _ := strconv.Atoi(found[1]); step > values {
					return nil, fmt.Errorf(`the step of %q is longer than its field; write such a period as "@every 90m"`, fields[i])
				}
			}
		}
		days := strings.Split(fields[len(fields)-1], ",")
		for i, day := range days {
			if found := sundayAsSeven.FindStringSubmatch(day); found != nil {
				if days[i] = "0"; found[1] != "" {
					days[i] += "," + found[1] + "-6"
				}
			}
		}
		fields[len(fields)-1] = strings.Join(days, ",")
	}
	return cronParser.Parse(zone + " " + strings.Join(fields, " "))
}

// nextOccurrence returns the first time of a normal expression that is later than after.
func nextOccurrence(expression string, after time.Time) (next time.Time, err error) {
	if len(expression) > maxCronSize {
		return next, errors.New("it is longer than 700 bytes")
	}
	schedule, err := parseCron(expression)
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
			next = nextByRealTime(*schedule, after)
		} else {
			next = nextByWallClock(*schedule, after)
		}
	}
	if next.IsZero() {
		return next, errors.New("it names no time in the next five years")
	}
	return next, nil
}

// nextByRealTime takes the zone's offsets one at a time. Given the zone itself, the
// parser's Next passes over the whole of a day that has no midnight.
func nextByRealTime(schedule cron.SpecSchedule, after time.Time) time.Time {
	for from := after.In(schedule.Location).Add(time.Nanosecond); ; {
		schedule.Location = time.FixedZone(from.Zone())
		next := schedule.Next(from.Add(-time.Nanosecond))
		_, change := from.ZoneBounds()
		if !change.IsZero() && !change.After(from) { // as on the last day of a leap year
			change = from.Add(time.Hour)
		}
		if change.IsZero() || next.Before(change) {
			return next
		}
		from = change
	}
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
