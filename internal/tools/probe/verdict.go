package probe

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
)

// Verdict is the outcome of one check, or of many together.
type Verdict string

// The verdicts, from best to worst.
const (
	// Skipped is a check that does not apply, such as comparing a lone member.
	Skipped Verdict = "skipped"
	// OK is a check that was measured and found nothing.
	OK Verdict = "ok"
	// NotMeasured is a check whose input the server did not give.
	NotMeasured Verdict = "not measured"
	// Inconclusive is a check whose measurements support neither answer.
	Inconclusive Verdict = "inconclusive"
	// Finding is a check that found a fault.
	Finding Verdict = "finding"
)

var severity = map[Verdict]int{Skipped: 1, OK: 2, NotMeasured: 3, Inconclusive: 4, Finding: 5}

// Worse returns the worse of two verdicts. Any is worse than the zero value.
func Worse(a, b Verdict) Verdict {
	if severity[b] > severity[a] {
		return b
	}
	return a
}

// ExitCode is 0 for health, 1 for a finding and 2 when neither was shown.
func (v Verdict) ExitCode() int {
	switch v {
	case OK:
		return 0
	case Finding:
		return 1
	default:
		return 2
	}
}

// Bytes formats a size for people.
func Bytes(n float64) string {
	units := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for math.Abs(n) >= 1024 && len(units) > 1 {
		n /= 1024
		units = units[1:]
	}
	if math.Abs(n) < 100 && units[0] != "B" {
		return fmt.Sprintf("%.1f %s", n, units[0])
	}
	return fmt.Sprintf("%.0f %s", n, units[0])
}

// Printable quotes text that could otherwise steer a terminal.
func Printable(s string) string {
	if strings.ContainsFunc(s, func(r rune) bool { return r == unicode.ReplacementChar || !unicode.IsPrint(r) }) {
		return strconv.Quote(s)
	}
	return s
}
