package top

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf8"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// nameColumns is the most that the column of names is widened. A longer name
// gets a line of its own, and is never cut.
const nameColumns = 40

// usageColumns lays out what follows a name.
const usageColumns = " %7s %7s %8s %8s %6s %7s %8s %6s\n"

// WriteText prints the report for a terminal.
func (r *Report) WriteText(out io.Writer) error {
	_, err := io.WriteString(out, r.text())
	return err
}

// Screen returns as many of the first rows as fit in a terminal of some height.
func (r *Report) Screen(height int) string {
	rows := height
	for rows > 1 && strings.Count(r.First(rows).text(), "\n") >= height {
		rows--
	}
	lines := strings.Split(strings.TrimSuffix(r.First(rows).text(), "\n"), "\n")
	return strings.Join(lines[:min(len(lines), height)], "\n")
}

func (r *Report) text() string {
	var b strings.Builder
	r.writeHeadline(&b)
	t := usageTable{out: &b, width: r.nameWidth()}
	t.heading("CLIENT")
	for _, c := range r.Clients {
		t.row(c.String(), c.Usage)
		fmt.Fprintf(&b, "  %s\n", c.Details())
	}
	t.heading("PREFIX")
	for _, p := range r.Prefixes {
		t.row(prefixText(p.Name), p.Usage)
	}
	t.heading("METHOD")
	for _, m := range r.Methods {
		t.row(m.Name, m.Usage)
	}
	r.writeSlowest(&b)
	return b.String()
}

func (r *Report) writeHeadline(b *strings.Builder) {
	var shares, missing []string
	for _, m := range r.Members {
		if m.Usage == nil {
			missing = append(missing, fmt.Sprintf("MISSING: member %s is not counted: %s\n", m.Name, m.Problem))
		} else {
			shares = append(shares, fmt.Sprintf("%s %s/s", m.Name, rate(m.Usage.CallsPerSecond)))
		}
	}
	fmt.Fprintf(b, "%s, the last %.0f s on %d of %d members: %s\n",
		r.Time.Format(time.TimeOnly), r.Seconds, len(shares), len(r.Members), strings.Join(shares, ", "))
	t := r.Total
	fmt.Fprintf(b, "%s, %s in, %s out, %d refused, %s, %s\n",
		counted(t.Calls, "call"), size(t.ReceivedBytes), size(t.SentBytes), t.Refusals, counted(t.Watchers, "watcher"), counted(t.Leases, "lease"))
	b.WriteString(strings.Join(missing, ""))
}

func (r *Report) nameWidth() int {
	names := []string{"CLIENT"}
	for _, c := range r.Clients {
		names = append(names, c.String())
	}
	for _, accounts := range [][]Account{r.Prefixes, r.Methods} {
		for _, a := range accounts {
			names = append(names, prefixText(a.Name))
		}
	}
	width := 0
	for _, name := range names {
		if n := utf8.RuneCountInString(name); n <= nameColumns {
			width = max(width, n)
		}
	}
	return width
}

// usageTable keeps the same columns across its sections, and around other lines.
type usageTable struct {
	out   *strings.Builder
	width int
}

func (t usageTable) heading(name string) {
	fmt.Fprintf(t.out, "\n%-*s"+usageColumns, t.width, name, "CALLS", "CALLS/S", "IN", "OUT", "TIME", "REFUSED", "WATCHERS", "LEASES")
}

func (t usageTable) row(name string, u Usage) {
	if utf8.RuneCountInString(name) > t.width {
		fmt.Fprintln(t.out, name)
		name = ""
	}
	fmt.Fprintf(t.out, "%-*s"+usageColumns, t.width, name, count(u.Calls), rate(u.CallsPerSecond),
		size(u.ReceivedBytes), size(u.SentBytes), duration(u.Seconds), count(u.Refusals), count(u.Watchers), count(u.Leases))
}

func (r *Report) writeSlowest(b *strings.Builder) {
	w := tabwriter.NewWriter(b, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "\nSLOWEST\tENDED\tMEMBER\tMETHOD\tOUT\tRESULT\tCLIENT\tKEY")
	for _, c := range r.Slowest {
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n",
			duration(c.Seconds), c.Ended.Format(time.TimeOnly), c.Member, c.Method, size(c.SentBytes), c.Code, c.Client, c.Key)
	}
	_ = w.Flush() // A strings.Builder takes all that it is given.
}

// prefixText puts into words the key with which a range of all keys begins.
func prefixText(prefix string) string {
	if prefix == probe.Printable("\x00") {
		return "(every key)"
	}
	return prefix
}

func count(n int64) string { return strconv.FormatInt(n, 10) }

func counted(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return count(n) + " " + noun
}

func size(bytes int64) string { return probe.Bytes(float64(bytes)) }

func rate(perSecond float64) string {
	if perSecond < 10 {
		return fmt.Sprintf("%.1f", perSecond)
	}
	return fmt.Sprintf("%.0f", perSecond)
}

func duration(seconds float64) string {
	if seconds < 1 {
		return rate(seconds*1000) + "ms"
	}
	return rate(seconds) + "s"
}
