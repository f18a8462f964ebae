package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/probe"
	"github.com/tenure-db/tenure/internal/wake"
)

// leaseSample bounds how many leases are asked for their remaining time.
const leaseSample = 300

type overdueLeases struct {
	sampled, listed int
	// spent had no time left, or were unknown, throughout the window.
	spent []int64
}

func listLeases(ctx context.Context, m *probe.Member) answer[[]int64] {
	return ask(ctx, m, func(ctx context.Context) ([]int64, error) {
		resp, err := m.Leases(ctx)
		if err != nil {
			return nil, err
		}
		ids := make([]int64, len(resp.Leases))
		for i, l := range resp.Leases {
			ids[i] = int64(l.ID)
		}
		slices.Sort(ids)
		return ids, nil
	})
}

// findOverdue follows a sample of the listed leases through the window. A TTL
// of 0 only means under a second, so one look proves nothing.
func findOverdue(ctx context.Context, conn *probe.Member, members []*member) answer[overdueLeases] {
	var all []int64
	for _, m := range members {
		all = append(all, m.before.leases.value...)
	}
	slices.Sort(all)
	all = slices.Compact(all)
	o := overdueLeases{listed: len(all), sampled: min(len(all), leaseSample)}
	for i := range o.sampled {
		o.spent = append(o.spent, all[i*len(all)/o.sampled])
	}
	const looks = 5
	for i := 0; i < looks && len(o.spent) > 0; i++ {
		if i > 0 {
			_ = wake.Sleep(ctx, window/(looks-1))
		}
		still := ask(ctx, conn, func(ctx context.Context) (spent []int64, _ error) {
			for _, id := range o.spent {
				resp, err := conn.TimeToLive(ctx, clientv3.LeaseID(id))
				if err != nil {
					return nil, err
				}
				// A lease of one second shows 0 however often it is renewed.
				if resp.TTL < 0 || (resp.TTL == 0 && resp.GrantedTTL > 1) {
					spent = append(spent, id)
				}
			}
			return spent, nil
		})
		if still.err != nil {
			return answer[overdueLeases]{err: still.err}
		}
		o.spent = still.value
	}
	return answer[overdueLeases]{value: o}
}

func (l look) lists(id int64) bool {
	_, found := slices.BinarySearch(l.leases.value, id)
	return found
}

// leaseHolders returns the members that gave both lease lists, and notes the
// rest. Learners serve none.
func leaseHolders(e *evidence, c *Check) []*member {
	var holders []*member
	for _, m := range e.members {
		switch {
		case m.after.status.IsLearner:
		case m.before.leases.err != nil:
			c.note(probe.NotMeasured, "%s did not list its leases: %v", m.name, m.before.leases.err)
		case m.after.leases.err != nil:
			c.note(probe.NotMeasured, "%s did not list its leases: %v", m.name, m.after.leases.err)
		default:
			holders = append(holders, m)
		}
	}
	if len(holders) == 0 && c.Verdict == "" {
		c.note(probe.NotMeasured, "only learners were examined")
	}
	return holders
}

func judgeOverdue(e *evidence, c *Check) {
	holders := leaseHolders(e, c)
	o := e.overdue.value
	if e.overdue.err != nil {
		c.note(probe.NotMeasured, "TimeToLive failed: %v", e.overdue.err)
	}
	var overdue []int64
	for _, id := range o.spent {
		if slices.ContainsFunc(holders, func(m *member) bool { return m.after.lists(id) }) {
			overdue = append(overdue, id)
		}
	}
	if len(overdue) > 0 {
		c.note(probe.Finding, "%d of %d leases sampled (%d exist) had no time left for %v and are still listed: %s",
			len(overdue), o.sampled, o.listed, window, leaseIDs(overdue))
	}
	c.note(probe.OK, "none among %d sampled of %d", o.sampled, o.listed)
}

func judgeLeaseLists(e *evidence, c *Check) {
	if !canCompare(e, c) {
		return
	}
	holders := leaseHolders(e, c)
	for _, a := range holders {
		var lacking []string
		var stray []int64
		for _, b := range holders {
			before := len(stray)
			for _, id := range a.before.leases.value {
				if a.after.lists(id) && !b.before.lists(id) && !b.after.lists(id) {
					stray = append(stray, id)
				}
			}
			if len(stray) > before {
				lacking = append(lacking, b.name)
			}
		}
		slices.Sort(stray)
		stray = slices.Compact(stray)
		if len(stray) > 0 {
			c.note(probe.Finding, "%s lists %d leases missing on %s, twice %v apart: %s",
				a.name, len(stray), strings.Join(lacking, " or "), window, leaseIDs(stray))
		}
	}
	c.note(probe.OK, "members list the same leases")
}

// leaseIDs shows the first few IDs as etcdctl spells them.
func leaseIDs(ids []int64) string {
	var shown []string
	for _, id := range ids[:min(len(ids), 3)] {
		shown = append(shown, fmt.Sprintf("%016x", id))
	}
	if len(ids) > len(shown) {
		shown = append(shown, "...")
	}
	return strings.Join(shown, ", ")
}
