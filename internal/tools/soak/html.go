package soak

import (
	_ "embed" // for the page's template
	"html/template"
	"io"
	"strings"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

//go:embed report.html
var pageSource string

// WriteHTML writes the report as one page that loads nothing and runs no script.
func (r *Report) WriteHTML(w io.Writer) error {
	page, err := template.New("report").Funcs(template.FuncMap{
		"bytes":  probe.Bytes,
		"role":   role,
		"charts": (*Result).charts,
		"class":  func(v probe.Verdict) string { return strings.ReplaceAll(string(v), " ", "-") },
		"concerns": func(r *Result) (worst []Check) {
			for _, c := range r.Checks {
				if c.Verdict == r.Verdict && c.Verdict != probe.OK {
					worst = append(worst, c)
				}
			}
			return worst
		},
	}).Parse(pageSource)
	if err != nil {
		return err
	}
	return page.Execute(w, r)
}
