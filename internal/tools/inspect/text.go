package inspect

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"text/tabwriter"
	"time"
)

// unknown fills a cell for which nothing is on record.
const unknown = "-"

// print aligns what write writes, and adds the notes.
func (h Header) print(out io.Writer, write func(io.Writer)) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	write(w)
	for _, note := range h.Notes {
		fmt.Fprintf(w, "\n%s\n", note)
	}
	return w.Flush()
}

// span formats seconds with about three digits.
func span(seconds float64) string {
	d := time.Duration(math.Abs(seconds) * float64(time.Second))
	switch {
	case d < time.Second:
		return d.Round(time.Millisecond).String()
	case d < time.Minute:
		return d.Round(100 * time.Millisecond).String()
	default:
		return d.Round(time.Second).String()
	}
}

func left(seconds float64) string {
	if seconds < 0 {
		return span(seconds) + " overdue"
	}
	return span(seconds) + " left"
}

// since returns the time that has passed, which clocks that differ could make negative.
func (h Header) since(t time.Time) string {
	if t.IsZero() {
		return unknown
	}
	return span(max(h.Time.Sub(t).Seconds(), 0))
}

func (h Header) ago(a *Act) string {
	if a == nil {
		return unknown
	}
	return h.since(a.Time) + " ago"
}

func (h Header) moment(t time.Time) string {
	return fmt.Sprintf("%s (%s ago)", t.Format("2006-01-02T15:04:05.000Z07:00"), h.since(t))
}

func (a *Act) who() string {
	if a == nil || a.Client == nil {
		return unknown
	}
	return cmp.Or(a.Client.Summary, unknown)
}

// renewal tells a lease that was never renewed from one whose past is not known.
func (h Header) renewal(l *Lease) string {
	switch {
	case l.Renewed != nil:
		return h.ago(l.Renewed) + " through " + l.Renewed.Member
	case l.Granted != nil:
		return "never"
	default:
		return unknown
	}
}

func (l *Lease) keysInBrief() string {
	switch {
	case len(l.Keys) == 0:
		return count(l.KeyCount, "key")
	case l.KeyCount == 1:
		return l.Keys[0].Text
	default:
		return fmt.Sprintf("%s and %d more", l.Keys[0].Text, l.KeyCount-1)
	}
}

func count(n int64, noun string) string {
	switch n {
	case 0:
		return "no " + noun + "s"
	case 1:
		return "1 " + noun
	default:
		return fmt.Sprintf("%d %ss", n, noun)
	}
}

// WriteText prints the list for a terminal.
func (list *LeaseList) WriteText(out io.Writer) error {
	return list.print(out, func(w io.Writer) {
		switch {
		case len(list.Leases) == 0 && list.Ended:
			fmt.Fprintln(w, "No lease is on record as having ended.")
		case len(list.Leases) == 0:
			fmt.Fprintln(w, "There are no leases.")
		case list.Ended:
			list.writeEnded(w)
		default:
			list.writeLive(w)
		}
		if len(list.Next) > 0 {
			fmt.Fprintf(w, "\nThese are %d of %d. See --limit.\n", len(list.Leases), list.Total)
		}
	})
}

func (list *LeaseList) writeLive(w io.Writer) {
	fmt.Fprintln(w, "ID\tTTL\tNOW\tCLOSEST\tRENEWED\tGRANTED BY\tKEYS")
	for _, l := range list.Leases {
		closest := unknown
		if l.Closest != nil {
			closest = left(l.Closest.Left)
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n", l.ID, span(l.TTL), left(l.Left), closest, list.renewal(&l), l.Granted.who(), l.keysInBrief())
	}
}

func (list *LeaseList) writeEnded(w io.Writer) {
	fmt.Fprintln(w, "ID\tTTL\tENDED\tGRANTED BY\tREVOKED BY\tKEYS")
	for _, l := range list.Leases {
		fmt.Fprintf(w, "%s\t%s\t%s %s\t%s\t%s\t%s\n", l.ID, span(l.TTL), l.State, list.ago(l.Ended), l.Granted.who(), l.Ended.who(), l.keysInBrief())
	}
}

// WriteText prints the report for a terminal.
func (r *LeaseReport) WriteText(out io.Writer) error {
	return r.print(out, func(w io.Writer) {
		switch {
		case r.Lease != nil:
			r.writeLease(w, "Lease "+r.ID, r.Lease)
		case r.Histories:
			fmt.Fprintf(w, "Lease %s is not live, and not among those that ended recently.\n", r.ID)
		default:
			fmt.Fprintf(w, "Lease %s is not live.\n", r.ID)
		}
		for _, l := range r.Earlier {
			r.writeLease(w, "\nAn earlier lease with this ID", &l)
		}
	})
}

func (r *LeaseReport) writeLease(w io.Writer, subject string, l *Lease) {
	switch l.State {
	case Live:
		fmt.Fprintf(w, "%s is live, with %s.\n\n", subject, left(l.Left))
	case Expired:
		fmt.Fprintf(w, "%s expired at %s.\n\n", subject, r.moment(l.Ended.Time))
	case Revoked:
		fmt.Fprintf(w, "%s was revoked at %s, with %s.\n\n", subject, r.moment(l.Ended.Time), left(l.Left))
		fmt.Fprintf(w, "Revoked by\t%s, through %s\n", l.Ended.who(), l.Ended.Member)
	}
	if l.Granted != nil {
		fmt.Fprintf(w, "Granted by\t%s, through %s\nGranted at\t%s\n", l.Granted.who(), l.Granted.Member, r.moment(l.Granted.Time))
	} else {
		fmt.Fprintln(w, "Granted by\tnot on record")
	}
	fmt.Fprintf(w, "TTL\t%s\n", span(l.TTL))
	switch {
	case l.Renewed != nil:
		fmt.Fprintf(w, "Last renewal\t%s, through %s\n", r.moment(l.Renewed.Time), l.Renewed.Member)
		fmt.Fprintf(w, "Closest renewal\t%s, at %s\n", left(l.Closest.Left), r.moment(l.Closest.Time))
	case l.Granted != nil:
		fmt.Fprintln(w, "Last renewal\tnever")
	default:
		fmt.Fprintln(w, "Last renewal\tnot on record")
	}
	fmt.Fprintf(w, "Keys\t%s", count(l.KeyCount, "key"))
	if l.Revision != 0 {
		fmt.Fprintf(w, ", deleted at revision %d", l.Revision)
	}
	fmt.Fprintln(w)
	for _, key := range l.Keys {
		fmt.Fprintf(w, "\t%s\n", key.Text)
	}
	if rest := l.KeyCount - int64(len(l.Keys)); rest > 0 {
		fmt.Fprintf(w, "\t(%d not shown)\n", rest)
	}
}

// WriteText prints the list for a terminal.
func (list *LockList) WriteText(out io.Writer) error {
	return list.print(out, func(w io.Writer) {
		if len(list.Locks) == 0 && list.Prefix != nil {
			fmt.Fprintf(w, "No lock or election whose name begins with %s is held.\n", list.Prefix.Text)
		} else if len(list.Locks) == 0 {
			fmt.Fprintln(w, "No lock or election is held.")
		}
		for i, lock := range list.Locks {
			if i > 0 {
				fmt.Fprintln(w)
			}
			list.writeLock(w, &lock)
		}
		if len(list.Next) > 0 {
			fmt.Fprintln(w, "\nThere are more. Give a longer prefix, or see --limit.")
		}
	})
}

func (list *LockList) writeLock(w io.Writer, lock *Lock) {
	fmt.Fprintln(w, lock.Name.Text)
	if lock.Blocker != nil {
		fmt.Fprintf(w, "  Nobody holds it: all wait for the older key %s\n", lock.Blocker.Text)
	}
	if lock.Unchecked {
		fmt.Fprintln(w, "  Many other keys are under this name. If one is older, the first in line is waiting for it.")
	}
	if lock.Holder != nil {
		list.writePlace(w, "holder", lock.Holder)
	}
	for i, waiter := range lock.Waiters {
		list.writePlace(w, fmt.Sprint("waiter ", i+1), &waiter)
	}
	if rest := lock.WaiterCount - int64(len(lock.Waiters)); rest > 0 {
		fmt.Fprintf(w, "  (%s not shown)\n", count(rest, "waiter"))
	}
}

func (list *LockList) writePlace(w io.Writer, role string, p *Place) {
	duration := unknown
	if !p.Since.IsZero() {
		duration = "for " + list.since(p.Since)
	}
	fmt.Fprintf(w, "  %s\t%s\t%s\tlease %s, %s\trevision %d", role, duration, p.Lease.Granted.who(), p.Lease.ID, left(p.Lease.Left), p.Revision)
	if p.Value != nil {
		fmt.Fprintf(w, "\tvalue %s", p.Value.Text)
	}
	fmt.Fprintln(w)
}
