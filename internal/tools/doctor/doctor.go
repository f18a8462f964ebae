// Package doctor examines a running Tenure or etcd cluster and says in plain
// words what is wrong with it.
//
// It only reads, its load is bounded, and it never reports a value. Gathering
// evidence is kept apart from judging it: each check is a pure function.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// Options says what to examine.
type Options struct {
	Targets []probe.Target
	Access  probe.Access
	// Discover adds the members that the cluster lists and Targets lacks.
	Discover bool
	// SkipHash leaves out the one check that makes each member read all its data.
	SkipHash bool
	// PrefixDepth is how many path segments make a prefix.
	PrefixDepth int
}

// Report is the outcome of an examination.
type Report struct {
	Verdict  probe.Verdict `json:"verdict"`
	Members  []Member      `json:"members"`
	Checks   []Check       `json:"checks"`
	Prefixes Prefixes      `json:"prefixes"`
}

// Member describes a member that answered.
type Member struct {
	Name     string `json:"name"`
	Endpoint string `json:"endpoint"`
	Version  string `json:"version"`
	Leader   bool   `json:"leader"`
	Learner  bool   `json:"learner,omitempty"`
	Revision int64  `json:"revision"`
	DBBytes  int64  `json:"db_bytes"`
	Release
}

// Check is the answer to one question.
type Check struct {
	Name     string        `json:"name"`
	Verdict  probe.Verdict `json:"verdict"`
	Evidence []string      `json:"evidence"`
	// Advice says what to do about a finding.
	Advice string `json:"advice,omitempty"`
}

// note records one observation. Only the evidence for the worst verdict is kept.
func (c *Check) note(v probe.Verdict, format string, args ...any) {
	if probe.Worse(c.Verdict, v) != v {
		return
	}
	if v != c.Verdict {
		c.Verdict = v
		c.Evidence = nil
	}
	if line := fmt.Sprintf(format, args...); !slices.Contains(c.Evidence, line) {
		c.Evidence = append(c.Evidence, line)
	}
}

// window separates the two looks at each member. A difference that outlasts it
// is not replication in flight.
const window = 2 * time.Second

// Examine looks at the cluster. It fails only if no member answers.
func Examine(ctx context.Context, o Options) (*Report, error) {
	e, err := gather(ctx, o)
	if err != nil {
		return nil, err
	}
	return diagnose(e), nil
}

func diagnose(e *evidence) *Report {
	r := &Report{Prefixes: e.prefixes}
	for _, m := range e.members {
		st := m.after.status
		r.Members = append(r.Members, Member{
			Name: m.name, Endpoint: m.endpoint, Version: st.Version, Release: m.release(),
			Leader: st.Leader == st.Header.GetMemberId(), Learner: st.IsLearner,
			Revision: st.Header.GetRevision(), DBBytes: st.DbSize,
		})
	}
	for _, rule := range rules {
		c := Check{Name: rule.name}
		rule.judge(e, &c)
		if c.Verdict == probe.Finding {
			c.Advice = rule.advice
		}
		r.Verdict = probe.Worse(r.Verdict, c.Verdict)
		r.Checks = append(r.Checks, c)
	}
	if e.prefixes.Error != "" {
		r.Verdict = probe.Worse(r.Verdict, probe.NotMeasured)
	}
	return r
}

// WriteText prints the report for a terminal, findings first.
func (r *Report) WriteText(out io.Writer) error {
	var b strings.Builder
	fmt.Fprintf(&b, "%s\n", r.headline())
	for _, c := range r.Checks {
		if c.Verdict == probe.Finding {
			fmt.Fprintf(&b, "\nFINDING: %s\n", c.Name)
			for _, line := range c.Evidence {
				fmt.Fprintf(&b, "  %s\n", probe.Printable(line))
			}
			fmt.Fprintf(&b, "  What to do: %s\n", c.Advice)
		}
	}
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w)
	for _, c := range r.Checks {
		if c.Verdict != probe.Finding {
			fmt.Fprintf(w, "%s\t%s\t%s\n", c.Verdict, c.Name, probe.Printable(strings.Join(c.Evidence, "; ")))
		}
	}
	fmt.Fprintln(w, "\nMEMBER\tENDPOINT\tVERSION\tRELEASE\tFORMAT\tROLE\tREVISION\tDATABASE")
	for _, m := range r.Members {
		role := "follower"
		if m.Leader {
			role = "leader"
		} else if m.Learner {
			role = "learner"
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%d\t%s\n", probe.Printable(m.Name), probe.Printable(m.Endpoint),
			probe.Printable(m.Version), probe.Printable(cmp.Or(m.Program, "unknown")), m.formatText(),
			role, m.Revision, probe.Bytes(float64(m.DBBytes)))
	}
	r.Prefixes.writeText(w)
	if err := w.Flush(); err != nil {
		return err
	}
	_, err := io.WriteString(out, b.String())
	return err
}

func (r *Report) headline() string {
	var found []string
	for _, c := range r.Checks {
		if c.Verdict == probe.Finding {
			found = append(found, c.Name)
		}
	}
	switch r.Verdict {
	case probe.Finding:
		return "Needs attention: " + strings.Join(found, ", ") + "."
	case probe.OK:
		return "Healthy."
	default:
		return "Nothing found, but not everything could be measured."
	}
}
