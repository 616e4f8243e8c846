package main

import (
	"errors"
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
	unit := time.Duration(1)
	text = strings.ToLower(strings.TrimSpace(text))
	if days, inDays := strings.CutSuffix(text, "d"); inDays && strings.Trim(days, "0123456789.") == "" {
		text, unit = days+"h", 24
	}
	d, err := time.ParseDuration(text)
	if err != nil || d <= 0 || d*unit/unit != d {
		return errors.New("it needs a positive time with its unit, such as 90m, 12h or 7d")
	}
	*a = age(d * unit)
	return nil
}

// parseTime reads RFC 3339, also with a space before the hour. The zone is needed,
// since a server's is seldom its operator's.
func parseTime(text string) (time.Time, error) {
	return time.Parse(time.RFC3339, strings.ToUpper(strings.Replace(strings.TrimSpace(text), " ", "T", 1)))
}
