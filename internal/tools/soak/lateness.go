package soak

import (
	"fmt"
	"sync"
	"time"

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

// add counts a key that was seen to go. The server started its TTL at some
// moment between request and reply, so the true deadline lies between the two
// given, and the server gets the benefit of the doubt on both sides.
func (e *expiries) add(notBefore, notAfter, seen time.Time) {
	e.gone++
	// Two machines' clocks run at slightly different rates.
	const drift = 5 * time.Millisecond
	if early := notBefore.Sub(seen); early > drift {
		e.early, e.earliest = e.early+1, max(e.earliest, early)
	}
	late := max(seen.Sub(notAfter), 0)
	e.total, e.latest = e.total+late, max(e.latest, late)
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
		c.Verdict, c.Detail = probe.Inconclusive, fmt.Sprintf("only %d keys were measured", e.gone)
	case float64(e.late) > lateShare*float64(e.gone):
		c.Detail = fmt.Sprintf("%d of %d keys went over %v late: %s", e.late, e.gone, e.limit, spread)
	default:
		c.Verdict, c.Detail = probe.OK, fmt.Sprintf("%d keys, none early, %s (limit %v)", e.gone, spread, e.limit)
	}
	return c
}

// deadlines follows the keys of the current phase until they go.
type deadlines struct {
	mu   sync.Mutex
	keys map[string]*deadline
}

type deadline struct {
	notBefore, notAfter time.Time
	seen                time.Time // by any member's watcher
}

func (d *deadlines) expect(key string, notBefore, notAfter time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.keys == nil {
		d.keys = map[string]*deadline{}
	}
	d.keys[key] = &deadline{notBefore: notBefore, notAfter: notAfter}
}

// extend records a renewal. One that went unanswered may still have taken
// effect: it passes a zero notBefore.
func (d *deadlines) extend(key string, notBefore, notAfter time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if k := d.keys[key]; k != nil {
		if k.notAfter = notAfter; !notBefore.IsZero() {
			k.notBefore = notBefore
		}
	}
}

func (d *deadlines) forget(key string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.keys, key)
}

// saw records a deletion and returns how late it is.
func (d *deadlines) saw(key string, now time.Time) (late time.Duration, known bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	k := d.keys[key]
	if k == nil {
		return 0, false
	}
	if k.seen.IsZero() {
		k.seen = now
	}
	return max(now.Sub(k.notAfter), 0), true
}

// lastDue returns the latest deadline among the keys that remain, or false if none does.
func (d *deadlines) lastDue() (due time.Time, remain bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, k := range d.keys {
		if k.seen.IsZero() && k.notAfter.After(due) {
			due = k.notAfter
		}
	}
	return due, !due.IsZero()
}

// settle ends the phase. Keys that remain are stuck if they were waited for.
func (d *deadlines) settle(into *expiries, waited bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, k := range d.keys {
		if !k.seen.IsZero() {
			into.add(k.notBefore, k.notAfter, k.seen)
		} else if waited {
			into.stuck++
		}
	}
	d.keys = nil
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
