package report

import (
	"bytes"
	"html/template"
	"strings"
)

// In pixels.
const (
	barsLeft    = 230
	barsWidth   = 420
	barPitch    = 18
	titleHeight = 32
)

// The chart has a background of its own, so that it reads on a dark page too.
var chartTemplate = template.Must(template.New("").Parse(
	`<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{{.Height}}" viewBox="0 0 760 {{.Height}}" font-family="system-ui, sans-serif" font-size="12" fill="#1f2328">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="20" fill="#59636e">Messages a second; longer is better. Each group has its own scale. Lines span the slowest and fastest run.</text>
{{- range .Groups}}
<text x="12" y="{{.Y}}" font-weight="600" font-size="13">{{.Title}}</text>
{{- range .Bars}}
<g transform="translate({{$.Left}} {{.Y}})">
<text x="-8" y="11" text-anchor="end">{{.Name}}</text>
<rect width="{{.Median}}" height="14" fill="{{if .Ours}}#2f81f7{{else}}#afb8c1{{end}}"/>
<path d="M{{.Least}} 7H{{.Greatest}}" stroke="#1f2328"/>
<text x="{{.Greatest}}" dx="6" y="11">{{.Label}}</text>
</g>
{{- end}}
{{- end}}
</svg>
`))

type barGroup struct {
	Title string
	Y     int
	Bars  []bar
}

type bar struct {
	Name, Label                string
	Ours                       bool
	Y, Least, Median, Greatest int
}

// chart draws the headline rows.
func chart(rows []Row, results Results) ([]byte, error) {
	var groups []barGroup
	y := 24
	for _, row := range rows {
		if !row.Headline {
			continue
		}
		entries, longest := results[row.Name].Entries, 1.0
		for _, e := range entries {
			_, _, greatest := e.spread(Rate)
			longest = max(longest, greatest)
		}
		y += titleHeight
		group := barGroup{Title: strings.ReplaceAll(row.Title, "`", ""), Y: y - 7}
		pixels := func(rate float64) int { return int(rate / longest * barsWidth) }
		for i, e := range entries {
			least, median, greatest := e.spread(Rate)
			group.Bars = append(group.Bars, bar{e.Name, figure(median), i == 0, y, pixels(least), pixels(median), pixels(greatest)})
			y += barPitch
		}
		groups = append(groups, group)
	}
	var svg bytes.Buffer
	err := chartTemplate.Execute(&svg, struct {
		Left, Height int
		Groups       []barGroup
	}{barsLeft, y + 12, groups})
	return svg.Bytes(), err
}
