package takeover

import (
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/state/member"
)

func stopped(applied, last uint64) report {
	return report{Position: etcdfile.Position{Applied: applied, Committed: applied, Last: last, Clean: true}}
}

func killed(applied, committed, last uint64) report {
	return report{Position: etcdfile.Position{Applied: applied, Committed: committed, Last: last}}
}

// viewOf gives the reports to the members a, b, c and so on, whose IDs count from 1.
func viewOf(reports ...report) view {
	v := view{cluster: new(member.Cluster), reports: map[uint64]report{}}
	for i, r := range reports {
		r.Member = uint64(i + 1)
		v.cluster.Members = append(v.cluster.Members, member.Member{ID: r.Member, Name: string(rune('a' + i))})
		v.reports[r.Member] = r
	}
	return v
}

func TestTheNewestDataIsTakenOnlyIfNoAcknowledgedWriteCanBeMissingFromIt(t *testing.T) {
	for name, c := range map[string]struct {
		view view
		edit func(v view)
		// want is the member whose data is taken, or else problem says why none is.
		want    uint64
		problem string
	}{
		"all equal":                                   {view: viewOf(stopped(9, 9), stopped(9, 9), stopped(9, 9)), want: 1},
		"stopped one after another":                   {view: viewOf(stopped(3, 4), stopped(8, 9), stopped(9, 12)), want: 3},
		"a longer log that was never committed":       {view: viewOf(stopped(3, 50), stopped(9, 9), stopped(8, 9)), want: 2},
		"on a quorum, but nobody knew":                {view: viewOf(stopped(9, 10), stopped(9, 10), stopped(9, 10)), want: 1},
		"killed long before the others stopped":       {view: viewOf(killed(2, 4, 5), stopped(9, 10), stopped(9, 10)), want: 2},
		"killed with entries that no quorum has":      {view: viewOf(killed(7, 9, 12), stopped(9, 9), stopped(9, 9)), want: 2},
		"killed while idle":                           {view: viewOf(killed(9, 9, 9), stopped(9, 9), killed(9, 9, 9)), want: 2},
		"killed with an entry that it may have acked": {view: viewOf(stopped(9, 10), killed(9, 9, 10), stopped(3, 3)), problem: "not stopped cleanly on member b (2),"},
		"committed, and in no database":               {view: viewOf(stopped(8, 8), stopped(8, 9), killed(8, 9, 9)), problem: "not stopped cleanly on member c (3),"},
		"a learner is the newest": {
			view: viewOf(killed(7, 9, 9), stopped(9, 9)), want: 2,
			edit: func(v view) { v.cluster.Members[1].Learner = true },
		},
		"learners do not dilute the quorum": {
			view: viewOf(killed(9, 9, 10), stopped(9, 9), stopped(9, 9)), problem: "not stopped cleanly on member a",
			edit: func(v view) {
				v.cluster.Members[1].Learner = true
				v.cluster.Members[2].Learner = true
			},
		},
		"one is absent": {
			view: viewOf(stopped(9, 9), stopped(9, 9), stopped(9, 9)), problem: "waiting for member b (2) to change",
			edit: func(v view) { delete(v.reports, 2) },
		},
		"one was added and never started": {
			view: viewOf(stopped(8, 9), stopped(9, 9), report{}), want: 2,
			edit: func(v view) {
				v.cluster.Members[2].Name = ""
				delete(v.reports, 3)
			},
		},
		"one imported before etcd ran again": {
			view: viewOf(report{Stage: imported, ImportedIndex: 5}, stopped(9, 9), stopped(9, 9)), problem: "since its data was imported on member a",
		},
		"no room for the newest database": {
			view:    viewOf(report{RoomBytes: 199}, report{Position: stopped(9, 9).Position, DatabaseBytes: 100, RoomBytes: 200}),
			problem: "disk space on member a (1)",
		},
	} {
		if c.edit != nil {
			c.edit(c.view)
		}
		o, found := c.view.obstacle()
		if found != (c.problem != "") || !strings.Contains(o.problem, c.problem) {
			t.Errorf("%s: the obstacle is %q, want %q", name, o.problem, c.problem)
		}
		if got := c.view.newest().Member; !found && got != c.want {
			t.Errorf("%s: takes the data of %d, want %d", name, got, c.want)
		}
	}
}
