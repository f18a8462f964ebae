package soak

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// Report is the outcome of a run.
type Report struct {
	Verdict     probe.Verdict `json:"verdict"`
	Started     time.Time     `json:"started"`
	Interrupted bool          `json:"interrupted"`
	Target      string        `json:"target"`
	// Version is the etcd version that the server reports.
	Version   string    `json:"version"`
	Scenarios []*Result `json:"scenarios"`
}

// Result is the outcome of one scenario.
type Result struct {
	Name    string        `json:"name"`
	About   string        `json:"about"`
	Verdict probe.Verdict `json:"verdict"`
	// Ops counts the operations, each called Unit, that succeeded in Seconds of load.
	Ops     int64    `json:"ops"`
	Unit    string   `json:"unit"`
	Seconds float64  `json:"seconds"`
	Checks  []Check  `json:"checks"`
	Phases  []Phase  `json:"phases,omitempty"`
	Members []Series `json:"members"`

	version string
}

// Check is one judgement, with its evidence in words.
type Check struct {
	Name    string        `json:"name"`
	Member  string        `json:"member,omitempty"`
	Role    string        `json:"role,omitempty"`
	Verdict probe.Verdict `json:"verdict"`
	Detail  string        `json:"detail"`
	// Grew names the functions whose live allocations grew most.
	Grew []Growth `json:"grew,omitempty"`
}

// Growth is one function's share of a heap's growth.
type Growth struct {
	Function string  `json:"function"`
	Bytes    float64 `json:"bytes"`
}

// Phase marks where a part of a scenario begins.
type Phase struct {
	Name    string  `json:"name"`
	Seconds float64 `json:"seconds"`
}

// Subject names what was checked, such as "memory of m2 (follower)".
func (c Check) Subject() string {
	if c.Member == "" {
		return c.Name
	}
	return fmt.Sprintf("%s of %s (%s)", c.Name, c.Member, c.Role)
}

// Load says how much work was done.
func (r *Result) Load() string {
	if r.Seconds == 0 {
		return "no load"
	}
	return fmt.Sprintf("%d %ss in %v, %.0f a second", r.Ops, r.Unit, seconds(r.Seconds), float64(r.Ops)/r.Seconds)
}

// Headline is the verdict in one sentence.
func (r *Report) Headline() string {
	var names []string
	for _, s := range r.Scenarios {
		if s.Verdict == r.Verdict {
			names = append(names, s.Name)
		}
	}
	list := strings.Join(names, ", ")
	switch r.Verdict {
	case probe.Finding:
		return "Fault found in " + list
	case probe.OK:
		return "Healthy in " + list
	case probe.Inconclusive:
		return "Inconclusive in " + list
	default:
		return "Could not measure " + list
	}
}

// WriteText prints the report for a terminal.
func (r *Report) WriteText(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "%s.\n", r.Headline())
	for _, s := range r.Scenarios {
		fmt.Fprintf(w, "\n%s: %s (%s)\n", s.Name, s.Verdict, s.Load())
		for _, c := range s.Checks {
			lines := strings.Split(c.Detail, "\n")
			fmt.Fprintf(w, "  %s\t%s\t%s\n", c.Verdict, probe.Printable(c.Subject()), probe.Printable(lines[0]))
			for _, line := range lines[1:] {
				fmt.Fprintf(w, "\t\t  %s\n", probe.Printable(line))
			}
			for _, g := range c.Grew {
				fmt.Fprintf(w, "\t\t  +%s  %s\n", probe.Bytes(g.Bytes), probe.Printable(g.Function))
			}
		}
	}
	return w.Flush()
}

func seconds(s float64) time.Duration {
	return time.Duration(s * float64(time.Second)).Round(time.Second)
}
