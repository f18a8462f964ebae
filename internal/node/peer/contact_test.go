package peer

import (
	"context"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/wire"
)

func blip(d time.Duration) func(*Config) { return func(c *Config) { c.Blip = d } }

// outage is a dialer that is refused for a time, as by a proxy that restarts.
type outage struct {
	active  atomic.Bool
	refused atomic.Int64
}

func (o *outage) install(c *Config) {
	c.Dial = func(ctx context.Context, url string) (net.Conn, error) {
		if o.active.Load() {
			o.refused.Add(1)
			return nil, syscall.ECONNREFUSED
		}
		return dial(ctx, url)
	}
}

func TestRefusalByTheMembersOwnMachineMeansGoneAtOnce(t *testing.T) {
	socket, err := net.Listen("unix", t.TempDir()+"/s")
	must(t, err)
	for _, listener := range []net.Listener{listen(t), socket} {
		a, b := newEnd(t, 1), newEndOn(t, listener, 2)
		join(t, a, b)
		if hello, ok := a.Greeting(2); !ok || hello.BootID != b.cfg.Self.BootID {
			t.Errorf("got the greeting %+v, %v", hello, ok)
		}
		b.Stop()
		a.expect(t, Down, Gone)
		if _, greeted := a.Greeting(2); greeted || a.Connected(2) || a.Send(2, wire.Message{}) {
			t.Error("the link is still up")
		}
	}
}

func TestMemberWhoseStreamsStillArriveIsNeverGone(t *testing.T) {
	var down outage
	a, b := newEnd(t, 1, blip(0), down.install), newEnd(t, 2)
	p := newProxy(t, b.url, nil)
	b.at(p.url)
	a.SetCluster(clusterOf(a, b))
	b.SetCluster(clusterOf(a, b))
	eventually(t, "both links", func() bool { return a.Connected(2) && b.Connected(1) })
	for len(a.events) > 0 {
		<-a.events
	}

	down.active.Store(true)
	p.stop()
	for event := await(t, a.events); event != Up || down.refused.Load() == 0; event = await(t, a.events) {
		if event == Gone {
			t.Fatal("the member was taken for gone")
		}
	}
}

func TestProxyThatCarriesBothDirectionsMayRestart(t *testing.T) {
	var down outage
	a, b := newEnd(t, 1, down.install), newEnd(t, 2, down.install)
	toA, toB := newProxy(t, a.url, nil), newProxy(t, b.url, nil)
	join(t, a.at(toA.url), b.at(toB.url))

	down.active.Store(true)
	toA.stop()
	toB.stop()
	eventually(t, "some refusals", func() bool { return down.refused.Load() > 20 })
	toA.start(t)
	toB.start(t)
	down.active.Store(false)
	a.expect(t, Down, Up)
	b.expect(t, Down, Up)
}

func TestDeathIsNoticedAfterABlipWhereNoRefusalProvesIt(t *testing.T) {
	const patience = 100 * time.Millisecond
	for name, urlFor := range map[string]func(*end) string{
		"behind a proxy":     func(e *end) string { return newProxy(t, e.url, nil).url },
		"behind a web proxy": func(e *end) string { return webProxy(t, e.url) },
		"behind a firewall":  func(*end) string { return blackHole(t) },
	} {
		a, b := newEnd(t, 1, blip(patience)), newEnd(t, 2)
		join(t, a, b.at(urlFor(b)))
		died := time.Now()
		b.Stop()
		a.expect(t, Down, Gone)
		if took := time.Since(died); took < patience {
			t.Errorf("%s: gone after only %v", name, took)
		}
	}
}

func TestNewProcessEndsTheStreamsWithTheOldOne(t *testing.T) {
	a, old := newEnd(t, 1), newEnd(t, 2)
	join(t, a, old)
	// A machine that restarts closes none of its connections.
	hello := helloTo(a, 2)
	hello.DiskID = 2
	hello.Release = "new"
	old.cfg.Port.listeners[0].Close()
	_, err := rawStream(t, a, messagesStream).exchange(hello.Marshal())
	must(t, err)
	first, second := await(t, a.events), await(t, a.events)
	if min(first, second) != Down || max(first, second) != Gone {
		t.Errorf("got the events %d and %d", first, second)
	}
}
