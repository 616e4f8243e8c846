package main

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// positive is a flag's number, which is 0 only if the flag was not given. A script's
// 0 must not come to mean "no limit".
type positive int

func (p *positive) Type() string   { return "int" }
func (p *positive) String() string { return strconv.Itoa(int(*p)) }

func (p *positive) Set(text string) error {
	n, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || n < 1 {
		return errors.New("it needs a whole number, 1 or more")
	}
	*p = positive(n)
	return nil
}

// age is a flag's positive duration, which may be in days.
type age time.Duration

func (a *age) Type() string { return "duration" }

func (a *age) String() string {
	if *a == 0 {
		return ""
	}
	return time.Duration(*a).String()
}

func (a *age) Set(text string) error {
	d, err := parseDuration(text)
	if err == nil && d <= 0 {
		err = errors.New("it needs a positive time")
	}
	*a = age(d)
	return err
}

var (
	daysOrWeeks = regexp.MustCompile(`[\d.]+[dw]`)
	maybeMonths = regexp.MustCompile(`^[\d.]+M`)
)

// parseDuration is [time.ParseDuration] in either case, and with days and weeks.
func parseDuration(text string) (time.Duration, error) {
	if text = strings.TrimSpace(text); maybeMonths.MatchString(text) {
		return 0, errors.New("a capital M could be minutes or months: write 6m for minutes, or days, as in 180d")
	}
	d, err := time.ParseDuration(daysOrWeeks.ReplaceAllStringFunc(strings.ToLower(text), func(part string) string {
		count, err := strconv.ParseFloat(part[:len(part)-1], 64)
		if err != nil {
			return part
		}
		if strings.HasSuffix(part, "w") {
			count *= 7
		}
		return strconv.FormatFloat(24*count, 'f', -1, 64) + "h"
	}))
	if err != nil {
		return 0, errors.New("it needs a time with its unit, such as 90m, 12h or 7d")
	}
	return d, nil
}

// parseTime reads RFC 3339, also with a space before the hour. The zone is needed,
// since a server's is seldom its operator's.
func parseTime(text string) (time.Time, error) {
	t, err := time.Parse(time.RFC3339, strings.ToUpper(strings.Replace(strings.TrimSpace(text), " ", "T", 1)))
	if err != nil {
		return t, errors.New("it needs a date, a time and a zone, as in 2030-01-31T09:00:00Z or 2030-01-31T09:00:00+01:00")
	}
	return t, nil
}
