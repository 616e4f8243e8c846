package mqsql

import (
	"testing"
	"time"
	_ "time/tzdata"
)

// These are for the test of their plans.
func (s *Store) CountDue() string       { return s.sql.render(countDue) }
func (s *Store) SelectFirstDue() string { return s.sql.render(selectFirstDue) }
func (s *Store) SelectDue() string      { return s.sql.render(selectDue) }

func TestOccurrences(t *testing.T) {
	for _, c := range []struct {
		expression string
		times      []string // in UTC; each follows from the one before
	}{
		{" 0  9 * *\tMON ", []string{"2027-01-02 00:00", "2027-01-04 09:00", "2027-01-11 09:00"}},
		{"@every 90m", []string{"2027-01-02 00:07", "2027-01-02 01:30", "2027-01-02 03:00"}},
		{"TZ=Asia/Kolkata @daily", []string{"2027-01-02 00:00", "2027-01-02 18:30"}},
		{"CRON_TZ=Europe/Berlin 30 2 * * *", []string{"2027-03-27 01:30", "2027-03-28 01:00", "2027-03-29 00:30"}},
		{"CRON_TZ=Europe/Berlin 30 2 * * *", []string{"2027-10-30 00:30", "2027-10-31 01:30", "2027-11-01 01:30"}},
		{"CRON_TZ=America/New_York 30 2 * * *", []string{"2027-03-13 07:30", "2027-03-14 07:00", "2027-03-15 06:30"}},
		{"CRON_TZ=America/New_York 30 1 * * *", []string{"2027-11-06 05:30", "2027-11-07 05:30", "2027-11-08 06:30"}},
		{"CRON_TZ=America/New_York 30 * * * *", []string{"2027-11-07 04:30", "2027-11-07 05:30", "2027-11-07 06:30"}},
		{"CRON_TZ=Africa/Cairo 0 * * * FRI", []string{"2027-04-23 21:00", "2027-04-29 22:00", "2027-04-29 23:00"}}, // it has no midnight
		{"CRON_TZ=Europe/Berlin 0 * 1 7 *", []string{"2028-12-31 12:00", "2029-06-30 22:00"}},
		{"0 0 * * 7", []string{"2027-01-02 00:00", "2027-01-03 00:00", "2027-01-10 00:00"}},
		{"0 0 * * 2,6-7", []string{"2027-01-01 00:00", "2027-01-02 00:00", "2027-01-03 00:00", "2027-01-05 00:00"}},
		{"0 0 * * Sat-Sun", []string{"2027-01-01 00:00", "2027-01-02 00:00", "2027-01-03 00:00", "2027-01-09 00:00"}},
		{"*/60 */24 * * *", []string{"2027-01-01 00:00", "2027-01-02 00:00"}},
	} {
		const layout = "2006-01-02 15:04"
		at, err := time.Parse(layout, c.times[0])
		for _, want := range c.times[1:] {
			if err == nil {
				at, err = nextOccurrence(normalCron(c.expression), at)
			}
			if got := at.UTC().Format(layout); err != nil || got != want {
				t.Errorf("%q: got %s, %v; want %s", c.expression, got, err, want)
			}
		}
	}
}
