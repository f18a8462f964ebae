package soak

import (
	"fmt"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// lateShare is the share of keys that may miss a limit, so that one hiccup of
// the measuring machine is not a finding.
const lateShare = 0.05

// expiries sums up how one phase's keys went.
type expiries struct {
	limit time.Duration

	gone, late, early, stuck int
	total, latest, earliest  time.Duration
	waited                   time.Duration // how long the stuck were waited for
}

// settle counts a phase's keys. Those that remain are stuck if they were waited for.
func (e *expiries) settle(deadlines []load.Deadline, waited bool) {
	for _, d := range deadlines {
		if !d.Seen.IsZero() {
			e.add(d)
		} else if waited {
			e.stuck++
		}
	}
}

// add counts a key that was seen to go. The server gets the benefit of the
// doubt on both sides of its deadline.
func (e *expiries) add(d load.Deadline) {
	e.gone++
	// Two machines' clocks run at slightly different rates.
	const drift = 5 * time.Millisecond
	if early := d.NotBefore.Sub(d.Seen); early > drift {
		e.early++
		e.earliest = max(e.earliest, early)
	}
	late := max(d.Seen.Sub(d.NotAfter), 0)
	e.total += late
	e.latest = max(e.latest, late)
	if late > e.limit {
		e.late++
	}
}

func (e *expiries) judge(name string) Check {
	const minKeys = 20
	c := Check{Name: name, Verdict: probe.Finding}
	ms := func(d time.Duration) time.Duration { return d.Round(time.Millisecond) }
	spread := fmt.Sprintf("%v late on average, %v at worst", ms(e.total/time.Duration(max(e.gone, 1))), ms(e.latest))
	switch {
	case e.early > 0:
		c.Detail = fmt.Sprintf("%d of %d keys went early, by up to %v", e.early, e.gone, ms(e.earliest))
	case e.stuck > 0:
		c.Detail = fmt.Sprintf("%d of %d keys were still there %v after they were due", e.stuck, e.gone+e.stuck, e.waited)
	case e.gone < minKeys:
		c.Verdict = probe.Inconclusive
		c.Detail = fmt.Sprintf("only %d keys were measured", e.gone)
	case float64(e.late) > lateShare*float64(e.gone):
		c.Detail = fmt.Sprintf("%d of %d keys went over %v late: %s", e.late, e.gone, e.limit, spread)
	default:
		c.Verdict = probe.OK
		c.Detail = fmt.Sprintf("%d keys, none early, %s (limit %v)", e.gone, spread, e.limit)
	}
	return c
}

// peaks holds each member's worst lateness since it was last sampled.
type peaks struct {
	mu    sync.Mutex
	worst map[int]time.Duration
}

func (p *peaks) raise(member int, late time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.worst == nil {
		p.worst = map[int]time.Duration{}
	}
	p.worst[member] = max(p.worst[member], late)
}

func (p *peaks) take(member int) (time.Duration, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	late, ok := p.worst[member]
	delete(p.worst, member)
	return late, ok
}
