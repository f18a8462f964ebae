package soak

import (
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

func TestThinningKeepsTheTrendAndThePeaks(t *testing.T) {
	s := run(maxSamples, LiveHeap, leak)
	s.samples[100].Values[Lateness] = 7
	s.samples = thin(s.samples)
	if late := points(s.samples, Lateness); len(s.samples) != maxSamples/2 || len(late) != 1 || late[0].value != 7 {
		t.Errorf("%d samples remain, with lateness %v", len(s.samples), late)
	}
	expect(t, "thinned", s.judgeMemory("memory"), probe.Finding, "70 B a lease")
}

func TestARunOwnsOnlyTheLeasesItIssued(t *testing.T) {
	ids := leaseIDs{base: 1 << 36}
	if id := ids.next(); !ids.owns(id) || ids.owns(id-1) || ids.owns(id+1) {
		t.Errorf("ownership is wrong around %x", id)
	}
}

func TestPageLeadsWithTheVerdictAndKeepsTextAsText(t *testing.T) {
	const hostile = `<img src="x">`
	s := run(120, LiveHeap, leak).with(CPU, constant).with(Lateness, func(float64) float64 { return 0 })
	check := s.judgeMemory("memory")
	check.Member, check.Grew = hostile, []Growth{{hostile, 1}}
	report := Report{Verdict: probe.Finding, Target: hostile, Scenarios: []*Result{
		{Name: "leases", Verdict: probe.Finding, Seconds: 120, Checks: []Check{check}, Members: []Series{{hostile, s.samples}, {Name: "silent"}}},
		{Name: "locks", Verdict: probe.NotMeasured},
	}}
	var out strings.Builder
	if err := report.WriteHTML(&out); err != nil {
		t.Fatal(err)
	}
	page := out.String()
	top, _, _ := strings.Cut(page, "<svg")
	if !strings.Contains(top, "<h1>Fault found in leases</h1>") || !strings.Contains(top, "leaks 70 B a lease") {
		t.Error("the verdict does not come before the charts")
	}
	for _, want := range []string{"Live heap", "Lateness of expiry", "CPU", "Not measured."} {
		if !strings.Contains(page, want) {
			t.Errorf("the page lacks %q", want)
		}
	}
	for _, unwanted := range []string{"<img", "<script", "http:", "https:", "NaN", "Inf ", "ZgotmplZ"} {
		if strings.Contains(page, unwanted) {
			t.Errorf("the page contains %q", unwanted)
		}
	}
}
