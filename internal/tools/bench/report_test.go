package bench

import (
	"encoding/xml"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"
)

func sampleReport() *Report {
	r := &Report{servers: []Server{{Name: "new"}, {Name: "a<b"}}, failed: []string{"idle-1-new-round2"}}
	put := r.add(Scenario{Name: "put", Group: Workloads}, 3)
	// The ratios are 2, 3 and 4, while the ratio of the medians would be 2.
	for round, rates := range [][]float64{{4000, 2000}, {3000, 1000}, {12000, 3000}} {
		put.record(0, round, []figure{{figureRate, rates[0]}, {figureP50, 1.234}, {figureDisk, 600}, {figureFailures, 0}})
		put.record(1, round, []figure{{figureRate, rates[1]}, {figureP50, 250}, {figureDisk, 1200}, {figureFailures, float64(round / 2)}})
	}
	r.add(Scenario{Name: "idle"}, 1).record(1, 0, []figure{{"lateness, ms", -1500}})
	return r
}

func TestTablesPairRoundsAndShowWhatFailed(t *testing.T) {
	got := sampleReport().Markdown()
	for _, want := range []string{
		"| put | 3 | 4,000 / 2,000 | 3.00x | 1.23 / 250 | - / - | - / - | - | 600 / 1,200 | 0.50x |",
		"| idle | 1 | lateness, ms | - | -1,500 | - |",
		"- a<b failed 1 operations of put on 3 members.",
		"- The run idle-1-new-round2 failed",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("want %q in:\n%s", want, got)
		}
	}
}

func TestConditionsShowEarlyLeasesAndUnmeasuredFigures(t *testing.T) {
	r := &Report{servers: []Server{{Name: "a"}, {Name: "b"}}}
	cell := r.add(Scenario{Name: "rtt-2ms", Group: Conditions}, 3)
	cell.record(0, 0, []figure{{figureWrites, 10}, {figureReadP99, 5}, {figureEarly, 0}})
	cell.record(1, 0, []figure{{figureWrites, 20}, {figureReadP99, math.NaN()}, {figureEarly, 2}})
	got := r.Markdown()
	if !strings.Contains(got, "| rtt-2ms | 3 | 10 / 20 | 5 / - |") || !strings.HasSuffix(got, "|\n\n- In rtt-2ms, b had 2 leases that went EARLY.\n") {
		t.Errorf("got:\n%s", got)
	}
}

func TestChartIsWellFormedAndShowsTheRatio(t *testing.T) {
	svg, err := sampleReport().Chart()
	if err != nil {
		t.Fatal(err)
	}
	var chart struct {
		Texts []string `xml:"text"`
	}
	if err := xml.Unmarshal(svg, &chart); err != nil || !slices.Contains(chart.Texts, "3.00x") || slices.Contains(chart.Texts, "idle") {
		t.Errorf("got %q, %v", chart.Texts, err)
	}
	if _, err := new(Report).Chart(); err == nil {
		t.Error("an empty report gave a chart")
	}
}

func TestQuantilesAreWithinOnePercent(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		values := rapid.SliceOfN(rapid.Int64Min(0), 1, 50).Draw(t, "values")
		var h histogram
		for _, v := range values {
			h.add(time.Duration(v))
		}
		slices.Sort(values)
		for q, want := range map[float64]int64{0.5: values[(len(values)-1)/2], 1: values[len(values)-1]} {
			if got := int64(h.quantile(q)); got > want || got < want-want/100 {
				t.Fatalf("quantile %v is %d, want %d", q, got, want)
			}
		}
	})
}

func TestScannersFindWhatDecodingWould(t *testing.T) {
	event := func(value string) *mvccpb.Event {
		return &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: key(7), ModRevision: 9, Value: []byte(value)}}
	}
	message, err := proto.Marshal(&pb.WatchResponse{WatchId: 3, Events: []*mvccpb.Event{event("a"), event("b")}})
	if err != nil {
		t.Fatal(err)
	}
	var got string
	eachField(message, fieldEvents, func(event []byte) { got += string(field(event, fieldKV, fieldValue)) })
	if got != "ab" {
		t.Errorf("got values %q", got)
	}
}

func TestSelectTakesNamesAndGroupsOnce(t *testing.T) {
	chosen, err := Select([]string{"failover", "operations"})
	if err != nil || len(chosen) != 2 || chosen[0].Name != "failover" {
		t.Errorf("got %v, %v", chosen, err)
	}
	if _, err := Select([]string{"putt"}); err == nil {
		t.Error("an unknown name was accepted")
	}
}
