package probe

import (
	"context"
	"fmt"
	"io"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// Metrics is one scrape of /metrics, by family name. A nil Metrics has no series.
type Metrics map[string]*dto.MetricFamily

// Metrics scrapes the member.
func (m *Member) Metrics(ctx context.Context) (Metrics, error) {
	return fetch(ctx, m, "/metrics", ParseMetrics)
}

// ParseMetrics reads Prometheus's text format.
func ParseMetrics(r io.Reader) (Metrics, error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(r)
	if err != nil {
		return nil, fmt.Errorf("reading /metrics: %w", err)
	}
	return families, nil
}

// Value sums a counter or gauge over its series, and reports whether the
// server exports it.
func (m Metrics) Value(name string) (float64, bool) { return m.Where(name, "", "") }

// Where is Value over the series that have the given label value. An exported
// family with no such series sums to zero.
func (m Metrics) Where(name, label, value string) (sum float64, ok bool) {
	family, ok := m[name]
	for _, series := range family.GetMetric() {
		matches := label == ""
		for _, l := range series.GetLabel() {
			matches = matches || l.GetName() == label && l.GetValue() == value
		}
		if matches {
			sum += series.GetCounter().GetValue() + series.GetGauge().GetValue() + series.GetUntyped().GetValue()
		}
	}
	return sum, ok
}

// Label returns a label's value in a family's first series that has it.
func (m Metrics) Label(name, label string) string {
	for _, series := range m[name].GetMetric() {
		for _, l := range series.GetLabel() {
			if l.GetName() == label {
				return l.GetValue()
			}
		}
	}
	return ""
}

// Above counts a histogram's observations that certainly exceed limit: those
// beyond the first bucket boundary at or over it.
func (m Metrics) Above(name string, limit float64) (above, total uint64, ok bool) {
	family, ok := m[name]
	for _, series := range family.GetMetric() {
		h := series.GetHistogram()
		total += h.GetSampleCount()
		for _, b := range h.GetBucket() {
			if b.GetUpperBound() >= limit {
				above += h.GetSampleCount() - min(b.GetCumulativeCount(), h.GetSampleCount())
				break
			}
		}
	}
	return above, total, ok
}
