package accounts

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/share"
)

var began = time.Unix(2_000_000_000, 0)

func entry(user, key string, u Usage) *Entry {
	return &Entry{Client: share.Identity{User: user, Address: "10.0.0.1:4000"}, Method: "KV/Range", Key: []byte(key), Usage: u}
}

func clientNamed(r *adminpb.AccountsResponse, user string) *adminpb.ClientAccount {
	for _, c := range r.Clients {
		if c.Client.User == user {
			return c
		}
	}
	return nil
}

func TestPrefixesAreCutWhereTheyMeanSomething(t *testing.T) {
	for key, want := range map[string]string{
		"/registry/pods/default/web-0":                   "/registry/pods/",
		"/registry/pods/":                                "/registry/pods/",
		"/registry/minions/node-1":                       "/registry/minions/",
		"/registry/services/endpoints/default/web":       "/registry/services/endpoints/",
		"/registry/cert-manager.io/certificates/ns/name": "/registry/cert-manager.io/certificates/",
		"/kubernetes.io/example.com/widgets/ns/name":     "/kubernetes.io/example.com/widgets/",
		"/tenant-a/registry/pods/default/web-0":          "/tenant-a/registry/pods/",
		"/registry/health":                               "/registry/",
		"/service/example.com/members/pg1":               "/service/example.com/",
		"app/users/17/name":                              "app/users/",
		"/app/config":                                    "/app/",
		"/key-00017":                                     "/key-",
		"session:8f3a":                                   "session:",
		"compact_rev_key":                                "compact_rev_key",
		"123456":                                         "1",
		"\x00":                                           "\x00",
		"/":                                              "/",
		"":                                               "",
		strings.Repeat("k", 1000):                        strings.Repeat("k", maxPrefixBytes),
	} {
		if got := string(Prefix([]byte(key))); got != want {
			t.Errorf("%q is cut to %q, want %q", key, got, want)
		}
	}
}

func TestStatementCoversItsWindowAndForgetsAfterTenMinutes(t *testing.T) {
	b := NewBook(began)
	for second := range 900 {
		b.Add(began.Add(time.Duration(second)*time.Second), entry("a", "/k", Usage{Calls: 1}))
	}
	for _, c := range []struct{ at, window, wantSeconds, wantCalls int64 }{
		{900, 60, 60, 60},
		{905, 60, 65, 60},
		{900, 3600, 600, 600},
		{1000, 60, 60, 0},
		{2000, 600, 600, 0},
	} {
		got := b.Statement(began.Add(time.Duration(c.at)*time.Second), time.Duration(c.window)*time.Second).Proto()
		if got.WindowNanos != c.wantSeconds*1e9 || got.Total.Calls != c.wantCalls {
			t.Errorf("%+v: got %d calls in %v", c, got.Total.Calls, time.Duration(got.WindowNanos))
		}
	}
	if len(b.closed) != keptPeriods {
		t.Errorf("%d periods are kept", len(b.closed))
	}
}

func TestClientAddsUpOverItsConnectionsAndIsToldByItsMainWork(t *testing.T) {
	b := NewBook(began)
	for i := range 100 {
		now := began.Add(time.Duration(i) * time.Second)
		b.Add(now, entry("a", "/registry/pods/", Usage{Calls: 1, SentBytes: 1 << 20}))
		light := entry("a", "/other/key", Usage{Calls: 1})
		light.Client.Address = fmt.Sprint("10.0.0.1:", 5000+i)
		light.Method = "KV/Put"
		b.Add(now, light)
	}
	r := b.Statement(began.Add(100*time.Second), time.Hour).Proto()
	if len(r.Clients) != 1 {
		t.Fatalf("clients: %v", r.Clients)
	}
	c := r.Clients[0]
	if c.Usage.Calls != 200 || c.Client.Address != "10.0.0.1" || c.Connection != "10.0.0.1:4000" || c.Method.Name != "KV/Range" || c.Prefix.Name != "/registry/pods/" {
		t.Errorf("got %v", c)
	}
}

func TestMethodIsCreditedWithNoMoreThanItHad(t *testing.T) {
	for calls, wantMost := range map[string]bool{"abc": false, "aabb": false, "aabc": false, "aabac": true, "bcaaaaaa": true} {
		b := NewBook(began)
		for i := range 100 * len(calls) {
			e := entry("a", "", Usage{Calls: 1})
			e.Method = string(calls[i%len(calls)])
			b.Add(began.Add(time.Duration(i)*100*time.Millisecond), e)
		}
		c := b.Statement(began.Add(2*time.Minute), time.Hour).Proto().Clients[0]
		had := c.Traffic * int64(strings.Count(calls, c.Method.Name)) / int64(len(calls))
		if most := 2*c.Method.Traffic > c.Traffic; c.Method.Traffic > had || most != wantMost {
			t.Errorf("%s: got %v", calls, c)
		}
	}
}

func TestSlowestCallsComeFirst(t *testing.T) {
	b := NewBook(began)
	for i := range int64(1000) {
		b.Add(began.Add(time.Duration(i)*30*time.Millisecond), entry("a", "/k", Usage{Calls: 1, Nanos: 1 + i*337%1000}))
	}
	slowest := b.Statement(began.Add(30*time.Second), time.Minute).Proto().Slowest
	if len(slowest) != slowestCalls {
		t.Fatalf("got %d calls", len(slowest))
	}
	for i, call := range slowest {
		if call.Nanos != int64(1000-i) {
			t.Errorf("call %d took %d ns", i, call.Nanos)
		}
	}
}

// The early clients each have more calls than the steady one makes between two
// evictions, so a table that evicted its lightest would never keep that one.
func TestSteadyClientIsNotKeptOutByEarlierOnes(t *testing.T) {
	b := NewBook(began)
	for i := range tableRows {
		b.Add(began, entry(fmt.Sprint("early", i), "", Usage{Calls: 40 + int64(i%20)}))
	}
	for i := range 100_000 {
		b.Add(began, entry(fmt.Sprint("passing", i), "", Usage{Calls: 1}))
		if i%40 == 0 {
			b.Add(began, entry("steady", "", Usage{Calls: 1}))
		}
	}
	r := b.Statement(began, time.Minute).Proto()
	if got := clientNamed(r, "steady").GetUsage().GetCalls(); got < 2500-r.Total.Calls/keptRows || got > 2500 {
		t.Errorf("the steady client has %d of its 2500 calls", got)
	}
}

func heapBytes() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// Every period is filled, and every name is longer than what is kept of it.
func TestHundredThousandClientsAndPrefixesFitIn16MiBAndTheHeaviestAreNamed(t *testing.T) {
	const clients = 100_000
	const step = (keptPeriods + 1) * periodLength / clients
	heavy := map[string]Usage{
		"calls":    {Calls: 10},
		"bytes":    {SentBytes: 3 << 20},
		"time":     {Nanos: 1e9},
		"refusals": {Refusals: 1},
	}
	padding := strings.Repeat("x", 300)
	before := heapBytes()
	b := NewBook(began)
	for i := range clients {
		now := began.Add(time.Duration(i) * step)
		long := func() string { return fmt.Sprint(i, padding) }
		b.Add(now, &Entry{
			Client: share.Identity{User: long(), Certificate: long(), Agent: long(), Address: fmt.Sprintf("[2001:db8:1111:2222:3333:4444:5555:%x]:40000", i)},
			Method: fmt.Sprint("Method", i%60), Key: fmt.Appendf(nil, "/a/%06d%s/%s", i, padding[:110], padding),
			Usage: Usage{Calls: 1, SentBytes: int64(100 + i%977), Nanos: int64(1000 + i%991)},
		})
		if i%100 == 0 {
			for name, u := range heavy {
				b.Add(now, entry(name, "/heavy/"+name+"/key", u))
			}
		}
	}
	held := heapBytes() - before
	t.Logf("the accounts hold %.1f MiB", float64(held)/(1<<20))
	if held >= 16<<20 || b.Evicted() == 0 {
		t.Errorf("the accounts hold %d bytes, and %d were evicted", held, b.Evicted())
	}

	r := b.Statement(began.Add(clients*step-1), time.Hour).Proto()
	if r.Total.Calls != clients+10*clients/100 {
		t.Errorf("the total has %d calls", r.Total.Calls)
	}
	for name, each := range heavy {
		var want Usage
		for range clients / 100 {
			want.add(&each)
		}
		if got := clientNamed(r, name).GetUsage(); got.String() != want.proto().String() {
			t.Errorf("the client that is heaviest in %s has %v, want %+v", name, got, want)
		}
		if !slices.ContainsFunc(r.Prefixes, func(a *adminpb.NamedAccount) bool { return a.Name == "/heavy/"+name+"/" }) {
			t.Errorf("the prefix that is heaviest in %s is not named", name)
		}
	}
}
