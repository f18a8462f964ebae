package share

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// newClient returns a client with a connection of its own.
func newClient(name string) Client {
	near, _ := net.Pipe()
	return Client{Name: name, Conn: NewConn(near)}
}

func isClosed(c Client) bool {
	c.Conn.mu.Lock()
	defer c.Conn.mu.Unlock()
	return c.Conn.closed
}

// hoard takes loans of one size until there is no room, and returns them.
func hoard(p *Pool, c Client, size int64) []*Loan {
	var loans []*Loan
	for {
		l := p.NewLoan(c)
		if !l.TryCover(size) {
			l.Repay()
			return loans
		}
		loans = append(loans, l)
	}
}

func held(t *testing.T, p *Pool, c Client, size int64) *Loan {
	t.Helper()
	l := p.NewLoan(c)
	if !l.TryCover(size) {
		t.Fatalf("%s cannot have %d, with %d lent", c.Name, size, p.Used())
	}
	return l
}

// ask starts a loan that may wait, and returns where its answer will go.
func ask(ctx context.Context, p *Pool, c Client, size int64) (*Loan, <-chan error) {
	l := p.NewLoan(c)
	answer := make(chan error, 1)
	go func() { answer <- l.Cover(ctx, size) }()
	synctest.Wait()
	return l, answer
}

func TestHoarderLeavesRoomForOthersAndForItsOwnSmallLoans(t *testing.T) {
	p := NewPool(Options{Limit: 1000})
	hog := newClient("hog")
	if loans := hoard(p, hog, 50); len(loans) != 15 {
		t.Fatalf("it got %d loans", len(loans))
	}
	held(t, p, hog, 1)
	held(t, p, newClient("polite"), 180)
}

func TestOneOversizeLoanIsMadeAtATimeAndIsNotStarved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPool(Options{Limit: 1000, AllowOversize: true})
		busy := newClient("busy")
		loans := hoard(p, busy, 100)
		_, answer := ask(t.Context(), p, newClient("large"), 1<<40)
		for _, l := range loans {
			l.Repay()
			if len(hoard(p, busy, 100)) > 0 && p.Waiting() > 0 {
				t.Fatal("a later loan passed the waiter")
			}
		}
		if err := <-answer; err != nil || p.NewLoan(newClient("second")).TryCover(1<<40) {
			t.Fatalf("got %v, with %d lent", err, p.Used())
		}
	})
}

func TestNewcomerPassesWaitersThatWantFarMore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPool(Options{Limit: 1000})
		first := held(t, p, newClient("first"), 600)
		ask(t.Context(), p, newClient("second"), 600)
		held(t, p, newClient("polite"), 200)
		first.Repay()
	})
}

func TestClientsTakeTurnsAndTheOneThatWantsMostIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPool(Options{Limit: 1, MaxWaiting: 3})
		hog := newClient("hog")
		running := held(t, p, hog, 1)
		first, _ := ask(t.Context(), p, hog, 1)
		_, second := ask(t.Context(), p, hog, 1)
		_, third := ask(t.Context(), p, hog, 1)
		polite, answer := ask(t.Context(), p, newClient("polite"), 1)
		if err := <-third; !errors.Is(err, errNoRoom) {
			t.Errorf("the hog's last call got %v", err)
		}
		running.Repay()
		first.Repay()
		if err := <-answer; err != nil || len(second) > 0 {
			t.Errorf("the polite call got %v, after %d more of the hog's", err, len(second))
		}
		polite.Repay()
	})
}

func TestWaiterThatGivesUpOwesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPool(Options{Limit: 100, Patience: time.Minute})
		held(t, p, newClient("busy"), 75)
		_, impatient := ask(t.Context(), p, newClient("a"), 50)
		ctx, cancel := context.WithCancel(t.Context())
		_, cancelled := ask(ctx, p, newClient("b"), 50)
		cancel()
		if a, b := <-impatient, <-cancelled; !errors.Is(a, errNoRoom) || !errors.Is(b, context.Canceled) || p.Used() != 75 || p.Waiting() != 0 {
			t.Errorf("got %v and %v, with %d lent", a, b, p.Used())
		}
	})
}

func TestWhoIsEndedForAWaiter(t *testing.T) {
	type holder struct {
		size          int64
		reading, ends bool
	}
	for name, c := range map[string]struct {
		holders []holder
		wanted  int64
		waited  time.Duration
	}{
		"the stalled client that holds most":     {[]holder{{size: 20}, {size: 400, ends: true}, {size: 300}}, 400, time.Second},
		"not one that reads":                     {[]holder{{size: 400, reading: true}, {size: 300, ends: true}}, 400, time.Second},
		"one that reads but holds twice as much": {[]holder{{size: 700, reading: true, ends: true}}, 300, time.Second},
		"nobody, if that would not make room":    {[]holder{{size: 600, reading: true}, {size: 20}}, 400, time.Minute},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := NewPool(Options{Limit: 1000, Patience: time.Minute})
			var loans []*Loan
			for i, h := range c.holders {
				loans = append(loans, held(t, p, newClient(fmt.Sprint(i)), h.size))
				loans[i].Sent()
			}
			start := time.Now()
			_, answer := ask(t.Context(), p, newClient("waiter"), c.wanted)
			for len(answer) == 0 {
				time.Sleep(searchInterval)
				synctest.Wait()
				for i, h := range c.holders {
					if h.reading {
						loans[i].client.Conn.carry(strideBytes)
					}
				}
			}
			if waited := time.Since(start); waited != c.waited {
				t.Errorf("%s: waited %v", name, waited)
			}
			for i, h := range c.holders {
				if isClosed(loans[i].client) != h.ends {
					t.Errorf("%s: holder %d ended: %v", name, i, !h.ends)
				}
			}
		})
	}
}

func TestHoardersOwnWaitEndsItAndSparesOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPool(Options{Limit: 1000})
		hog := newClient("hog")
		paused := newClient("paused")
		held(t, p, paused, 10).Sent()
		for _, l := range hoard(p, hog, 100) {
			l.Sent()
		}
		start := time.Now()
		_, answer := ask(t.Context(), p, hog, 100)
		<-answer
		synctest.Wait()
		if time.Since(start) != 5*time.Second || !isClosed(hog) || isClosed(paused) || p.Used() != 10 {
			t.Errorf("after %v, %d is lent", time.Since(start), p.Used())
		}
	})
}

func TestSeizingEndsOnlyAClientThatHoldsFarMore(t *testing.T) {
	p := NewPool(Options{Limit: 6})
	ended := map[string]int{}
	seize := func(name string) bool {
		l := p.NewLoan(Client{Name: name})
		l.OnEviction(func() { ended[name]++ })
		return l.Seize(1)
	}
	got := map[string]int{}
	for _, name := range []string{"hog", "polite"} {
		for seize(name) {
			got[name]++
		}
	}
	if got["hog"] != 6 || got["polite"] != 2 || ended["hog"] != 2 || ended["polite"] != 0 {
		t.Errorf("got %v, ended %v", got, ended)
	}
}

func TestClosingAConnectionRepaysWhatWasSentOnIt(t *testing.T) {
	p := NewPool(Options{Limit: 1000})
	c := newClient("c")
	loans := hoard(p, c, 100)
	for _, l := range loans[1:] {
		l.Sent()
	}
	loans[2].Repay()
	if err := c.Conn.Close(); err != nil || p.Used() != 100 {
		t.Fatalf("%d is lent: %v", p.Used(), err)
	}
	loans[0].Sent()
	if p.Used() != 0 || len(p.accounts) != 0 {
		t.Errorf("%d is lent to %d clients", p.Used(), len(p.accounts))
	}
}

func TestOnlyTheRelaysConnectionCanSpeakForAnother(t *testing.T) {
	relay := new(Relay)
	behind := newClient("behind").Conn
	md := metadata.Pairs(ticketKey, "put there by the client")
	ticket := relay.Issue(behind, "", md)
	over := func(c *Conn) context.Context {
		return peer.NewContext(metadata.NewIncomingContext(t.Context(), md), &peer.Peer{LocalAddr: c.LocalAddr()})
	}
	gateway := newClient("gateway").Conn
	gateway.relay = relay
	if conn, got, err := Origin(over(gateway)); conn != behind || got != ticket {
		t.Errorf("the gateway's call: %v", err)
	}
	stranger := newClient("stranger").Conn
	if conn, got, err := Origin(over(stranger)); conn != stranger || got != nil {
		t.Errorf("a network client passed for another: %v", err)
	}
	ticket.Close()
	if _, _, err := Origin(over(gateway)); !errors.Is(err, errNoTicket) {
		t.Errorf("after the call's end: %v", err)
	}
}
