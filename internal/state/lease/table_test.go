package lease

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strconv"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/storage/store"
)

func grant(t *testing.T, table *Table, id, ttl, clockMicros int64) Lease {
	t.Helper()
	l, err := table.Grant(id, Micros(ttl), clockMicros)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func TestLeasesFallDueByDeadlineThenID(t *testing.T) {
	var table Table
	for _, id := range []int64{3, -1, 2, 1} {
		grant(t, &table, id, 5, 0)
	}
	table.Renew(1, 1)
	if l, ok := table.Due(5*microsPerSecond - 1); ok {
		t.Fatalf("lease %d is due early", l.ID)
	}
	var order []int64
	for table.Len() > 0 {
		l, _ := table.Due(6 * microsPerSecond)
		order = append(order, l.ID)
		table.Remove(l.ID)
	}
	if want := []int64{-1, 2, 3, 1}; !slices.Equal(order, want) || table.deadlines.Len() != 0 {
		t.Errorf("fell due as %v, want %v; %d deadlines are left", order, want, table.deadlines.Len())
	}
}

func TestGrantRefusesAsEtcdDoes(t *testing.T) {
	var table Table
	grant(t, &table, 1, MaxTTL, 0)
	for _, c := range []struct {
		id, ttl int64
		want    error
	}{
		{0, 5, rpctypes.ErrGRPCLeaseNotFound},
		{1, 5, rpctypes.ErrGRPCLeaseExist},
		{1, MaxTTL + 1, rpctypes.ErrGRPCLeaseTTLTooLarge},
	} {
		if _, err := table.Grant(c.id, Micros(c.ttl), 0); !errors.Is(err, c.want) {
			t.Errorf("Grant(%d, %d) = %v, want %v", c.id, c.ttl, err, c.want)
		}
	}
}

func TestClockAndDeadlinesCannotOverflow(t *testing.T) {
	clock := Advance(Advance(5, math.MaxInt64), math.MaxInt64)
	if back := Advance(clock, math.MinInt64); clock <= 0 || back != clock {
		t.Fatalf("the clock reads %d, then %d", clock, back)
	}
	var table Table
	if l := grant(t, &table, 1, MaxTTL, clock); l.Remaining(clock) != MaxTTL {
		t.Errorf("%d s remain of the longest TTL", l.Remaining(clock))
	}
	if l := grant(t, &table, 2, math.MinInt64, 0); l.TTL() != 1 || l.Remaining(clock) != 0 {
		t.Errorf("a negative TTL gave %+v, with %d s left long after", l, l.Remaining(clock))
	}
}

func TestViewIsUntouchedByLaterChanges(t *testing.T) {
	var table Table
	l := grant(t, &table, 1, 5, 0)
	table.Move([]byte("b"), 0, 1)
	table.Move([]byte("a"), 0, 1)
	view := table.View()
	table.Move([]byte("a"), 1, 2)
	table.Renew(1, 100)
	next, _ := view.NextDeadline()
	if got := fmt.Sprintf("%s", view.Keys(1)); got != "[a b]" || next != l.DeadlineMicros || !slices.Equal(slices.Collect(view.All()), []Lease{l}) {
		t.Errorf("the old view has keys %s and deadline %d", got, next)
	}
	if got := fmt.Sprintf("%s", table.View().Keys(1)); got != "[b]" {
		t.Errorf("the new view has keys %s", got)
	}
}

func BenchmarkHeapPerLease(b *testing.B) {
	const leases = 100_000
	heap := func() float64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return float64(m.HeapAlloc)
	}
	for b.Loop() {
		var table Table
		before := heap()
		for i := range int64(leases) {
			id := (i + 1) * 0x5851f42d4c957f2d
			if _, err := table.Grant(id, Micros(10), i); err != nil {
				b.Fatal(err)
			}
			table.Move(fmt.Appendf(nil, "/services/instance/%016x", id), 0, id)
		}
		table.Save(store.NewMemory().NewBatch())
		b.ReportMetric((heap()-before)/leases, "heap-B/lease")
		runtime.KeepAlive(&table)
	}
}

func TestLeaseOfPartOfASecondShowsTimeLeftUntilItIsDue(t *testing.T) {
	l := Lease{TTLMicros: 300_000, DeadlineMicros: 300_000}
	if fresh, nearlyDue, due := l.Remaining(0), l.Remaining(299_999), l.Remaining(300_000); fresh != 1 || nearlyDue != 1 || due != 0 {
		t.Errorf("it shows %d, %d and %d seconds", fresh, nearlyDue, due)
	}
}

func TestKeysLeaveInBulkAsTheyDoOneByOne(t *testing.T) {
	var bulk, single Table
	ids := []int64{math.MinInt64, -1, 1, 2, math.MaxInt64}
	for _, id := range ids {
		grant(t, &bulk, id, 5, 0)
	}
	gone := map[string]int64{}
	for i := range 1000 {
		key, id := strconv.Itoa(i), ids[i%len(ids)]
		bulk.Move([]byte(key), 0, id)
		switch {
		case i%3 == 0 || id == 1:
			gone[key] = id
		case id != -1 && id != math.MaxInt64:
			single.Move([]byte(key), 0, id)
		}
	}
	bulk.Detach(func(yield func([]byte, int64) bool) {
		for key, id := range gone {
			if !yield([]byte(key), id) {
				return
			}
		}
	}, len(gone))
	bulk.Remove(-1)
	bulk.Remove(math.MaxInt64)
	for _, id := range ids {
		got, _ := bulk.weights.Get(id)
		want, _ := single.weights.Get(id)
		if got != want || !slices.EqualFunc(bulk.Keys(id), single.Keys(id), slices.Equal) {
			t.Errorf("lease %d has %d keys that weigh %v, want %d and %v", id, len(bulk.Keys(id)), got, len(single.Keys(id)), want)
		}
	}
}
