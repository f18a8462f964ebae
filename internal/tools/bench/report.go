package bench

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A figure is one measurement. Its name ends with its unit.
type figure struct {
	name  string
	value float64
}

func (f figure) String() string { return "{" + f.name + ": " + format(f.value) + "}" }

// The figures of every workload. A rate counts only what succeeded.
const (
	figureRate     = "ops/s"
	figureP50      = "p50, ms"
	figureP99      = "p99, ms"
	figureCPU      = "CPU, µs/op"
	figureDisk     = "disk, B/op"
	figureFailures = "failed operations"
)

// These figures should be zero, and the report has a note for each that is not.
const (
	figureEarly     = "leases that went EARLY"
	figureRemaining = "leases that were still there when the wait ended, so that the lateness is understated"
)

func millis(d time.Duration) float64          { return d.Seconds() * 1000 }
func mebibytes[T int64 | uint64](n T) float64 { return float64(n) / (1 << 20) }

// median returns NaN for no values.
func median(values []float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// Report holds every figure of every round.
type Report struct {
	servers []Server
	rows    []*row
	failed  []string
}

// A row is one scenario on one size of cluster.
type row struct {
	scenario Scenario
	members  int
	names    []string
	// values maps each series to its value in each round that finished.
	values map[series]map[int]float64
}

type series struct {
	name   string
	server int
}

func (r *Report) add(s Scenario, members int) *row {
	r.rows = append(r.rows, &row{scenario: s, members: members, values: map[series]map[int]float64{}})
	return r.rows[len(r.rows)-1]
}

func (r *row) record(server, round int, figures []figure) {
	for _, f := range figures {
		if !slices.Contains(r.names, f.name) {
			r.names = append(r.names, f.name)
		}
		if math.IsNaN(f.value) { // It could not be measured in this round.
			continue
		}
		s := series{f.name, server}
		if r.values[s] == nil {
			r.values[s] = map[int]float64{}
		}
		r.values[s][round] = f.value
	}
}

func (r *row) rounds(name string, server int) []float64 {
	return slices.Collect(maps.Values(r.values[series{name, server}]))
}

// total adds up the rounds, because a median could hide a bad one.
func (r *row) total(name string, server int) (sum float64) {
	for _, n := range r.rounds(name, server) {
		sum += n
	}
	return sum
}

// ratio is the median over rounds of the first server's figure over the
// second's. Pairing them by round cancels drift in the machine's speed.
func (r *row) ratio(name string) float64 {
	var ratios []float64
	for round, first := range r.values[series{name, 0}] {
		if second := r.values[series{name, 1}][round]; second > 0 && first >= 0 {
			ratios = append(ratios, first/second)
		}
	}
	return median(ratios)
}

// format keeps three significant digits, and all the digits of a large number.
func format(v float64) string {
	switch size := math.Abs(v); {
	case math.IsNaN(v):
		return "-"
	case size >= 1000:
		digits := strconv.FormatFloat(size, 'f', 0, 64)
		for at := len(digits) - 3; at > 0; at -= 3 {
			digits = digits[:at] + "," + digits[at:]
		}
		if v < 0 {
			return "-" + digits
		}
		return digits
	case size >= 100:
		return strconv.FormatFloat(v, 'f', 0, 64)
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}

func times(ratio float64) string {
	if math.IsNaN(ratio) {
		return "-"
	}
	return fmt.Sprintf("%.2fx", ratio)
}

// Markdown returns a table each of the workloads, the conditions and the other
// scenarios. Each number is the median of its rounds.
func (r *Report) Markdown() string {
	var names []string
	for _, s := range r.servers {
		names = append(names, s.Name)
	}
	var workloads, conditions, others [][]string
	var notes string
	for _, row := range r.rows {
		head := []string{row.scenario.Name, strconv.Itoa(row.members)}
		if row.scenario.Group == Workloads {
			workloads = append(workloads, slices.Concat(head, []string{
				r.joined(row, figureRate), times(row.ratio(figureRate)), r.joined(row, figureP50),
				r.joined(row, figureP99), r.joined(row, figureCPU), times(row.ratio(figureCPU)),
				r.joined(row, figureDisk), times(row.ratio(figureDisk)),
			}))
			notes += r.failedOperations(row)
			continue
		}
		if row.scenario.Group == Conditions {
			cells := head
			for _, name := range conditionFigures {
				cells = append(cells, r.joined(row, name))
			}
			conditions = append(conditions, cells)
			notes += r.leaseNotes(row)
			continue
		}
		for _, name := range row.names {
			others = append(others, slices.Concat(head, []string{name}, r.medians(row, name), []string{times(row.ratio(name))}))
		}
	}
	for _, label := range r.failed {
		notes += fmt.Sprintf("- The run %s failed, and is left out.\n", label)
	}
	rate := figureRate + ", " + strings.Join(names, " / ")
	return table([]string{"Workload", "Members", rate, "Ratio", figureP50, figureP99, figureCPU, "CPU ratio", figureDisk, "Disk ratio"}, workloads) +
		table(slices.Concat([]string{"Condition, " + strings.Join(names, " / "), "Members"}, conditionFigures), conditions) +
		table(slices.Concat([]string{"Scenario", "Members", "Figure"}, names, []string{"Ratio"}), others) + notes
}

func (r *Report) medians(row *row, name string) []string {
	var cells []string
	for server := range r.servers {
		cells = append(cells, format(median(row.rounds(name, server))))
	}
	return cells
}

func (r *Report) joined(row *row, name string) string {
	return strings.Join(r.medians(row, name), " / ")
}

func (r *Report) failedOperations(row *row) (notes string) {
	for i, server := range r.servers {
		if total := row.total(figureFailures, i); total > 0 {
			notes += fmt.Sprintf("- %s failed %s operations of %s on %d members.\n", server.Name, format(total), row.scenario.Name, row.members)
		}
	}
	return notes
}

func (r *Report) leaseNotes(row *row) (notes string) {
	for i, server := range r.servers {
		for _, name := range []string{figureEarly, figureRemaining} {
			if total := row.total(name, i); total > 0 {
				notes += fmt.Sprintf("- In %s, %s had %s %s.\n", row.scenario.Name, server.Name, format(total), name)
			}
		}
	}
	return notes
}

func table(head []string, rows [][]string) string {
	if len(rows) == 0 {
		return ""
	}
	line := func(cells []string) string { return "| " + strings.Join(cells, " | ") + " |\n" }
	out := line(head) + strings.Repeat("|---", len(head)) + "|\n"
	for _, cells := range rows {
		out += line(cells)
	}
	return out + "\n"
}
