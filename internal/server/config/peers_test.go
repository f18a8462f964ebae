package config

import (
	"context"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
)

// A zone is what a test's DNS server knows. Every SRV record has port 2380.
type zone struct {
	targets map[string][]string
	hosts   map[string][4]byte
	failing string
	// unready, while it holds, makes every name unknown.
	unready *atomic.Bool
}

func (z zone) answer(query []byte) ([]byte, error) {
	var m dnsmessage.Message
	if err := m.Unpack(query); err != nil {
		return nil, err
	}
	q := m.Questions[0]
	m.Response, m.Authoritative, m.Additionals = true, true, nil
	add := func(body dnsmessage.ResourceBody) {
		m.Answers = append(m.Answers, dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: body})
	}
	name := strings.TrimSuffix(q.Name.String(), ".")
	addr, isHost := z.hosts[name]
	switch {
	case z.unready != nil && z.unready.Load():
		m.RCode = dnsmessage.RCodeNameError
		return m.Pack()
	case name == z.failing:
		m.RCode = dnsmessage.RCodeServerFailure
	case isHost && q.Type == dnsmessage.TypeA:
		add(&dnsmessage.AResource{A: addr})
	case !isHost && z.targets[name] == nil:
		m.RCode = dnsmessage.RCodeNameError
	}
	for _, target := range z.targets[name] {
		add(&dnsmessage.SRVResource{Port: 2380, Target: dnsmessage.MustNewName(target + ".")})
	}
	return m.Pack()
}

// serve answers on loopback, and returns a resolver that asks nobody else.
func (z zone) serve(t *testing.T) *net.Resolver {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var wg sync.WaitGroup
	t.Cleanup(func() { conn.Close(); wg.Wait() })
	wg.Go(func() {
		for buf := make([]byte, 1500); ; {
			n, from, err := conn.ReadFrom(buf)
			if err != nil {
				return
			}
			reply, err := z.answer(buf[:n])
			if err != nil {
				t.Error(err)
			}
			_, _ = conn.WriteTo(reply, from)
		}
	})
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "udp", conn.LocalAddr().String())
	}}
}

var testZone = zone{
	targets: map[string][]string{
		"_etcd-server._tcp.example.test":         {"a.example.test", "b.example.test", "unborn.example.test"},
		"_etcd-server-ssl-two._tcp.example.test": {"a.example.test"},
		"_etcd-server._tcp.flaky.test":           {"a.example.test"},
		"_etcd-server._tcp.twice.test":           {"a.example.test", "alias.example.test"},
	},
	hosts: map[string][4]byte{
		"a.example.test": {127, 0, 0, 11}, "alias.example.test": {127, 0, 0, 11}, "b.example.test": {127, 0, 0, 12},
	},
	failing: "_etcd-server-ssl._tcp.flaky.test",
}

func TestPeersComeFromSRVRecords(t *testing.T) {
	resolver := testZone.serve(t)
	three := map[string][]string{
		"me":                              {"http://a.example.test:2380"},
		"http://b.example.test:2380":      {"http://b.example.test:2380"},
		"http://unborn.example.test:2380": {"http://unborn.example.test:2380"},
	}
	for args, want := range map[string]map[string][]string{
		"http://a.example.test:2380":                           three,
		"http://127.0.0.11:2380":                               three,
		"https://a.example.test:2380 --discovery-srv-name=two": {"me": {"https://a.example.test:2380"}},
	} {
		got, err := mustLoad(t, "--name=me --discovery-srv=example.test --initial-advertise-peer-urls="+args).Peers(t.Context(), resolver)
		if err != nil {
			t.Fatalf("%s: %v", args, err)
		}
		wantEqual(t, got, want)
	}
}

func TestPeersMustIncludeThisMember(t *testing.T) {
	resolver := testZone.serve(t)
	const me = "--name=me --initial-advertise-peer-urls=http://127.0.0.11:2380 "
	if _, err := mustLoad(t, me+"--initial-cluster=me=http://a.example.test:2380").Peers(t.Context(), resolver); err != nil {
		t.Errorf("a name for the same address: %v", err)
	}
	for args, want := range map[string]string{
		"--initial-cluster=you=http://127.0.0.11:2380":                                  `no member called "me"`,
		"--initial-cluster=me=http://b.example.test:2380":                               "but --initial-advertise-peer-urls is",
		"--initial-cluster=me=http://127.0.0.11:2380,me=http://127.0.0.11:2381":         "but --initial-advertise-peer-urls is",
		"--discovery-srv=absent.test":                                                   "there is no SRV record",
		"--discovery-srv=example.test --discovery-srv-name=two":                         "none is this member's",
		"--discovery-srv=flaky.test":                                                    "server misbehaving",
		"--discovery-srv=twice.test":                                                    "several records",
		"--initial-cluster=me=http://127.0.0.11:2380,=http://127.0.0.12:2380":           "no name for http://127.0.0.12:2380",
		"--initial-cluster=you=http://127.0.0.11:2380 --initial-cluster-state=existing": `no member called "me"`,
		"--discovery=https://discovery.example.test/token":                              "no discovery service",
	} {
		_, err := mustLoad(t, me+args).Peers(t.Context(), resolver)
		wantError(t, err, want)
	}
}

// onWrite calls a function for each line of a log.
type onWrite func()

func (f onWrite) Write(line []byte) (int, error) {
	f()
	return len(line), nil
}

func TestNamesThatDoNotResolveYetAreWaitedFor(t *testing.T) {
	const me = "--name=me --initial-advertise-peer-urls=http://127.0.0.11:2380 "
	z := testZone
	z.unready = new(atomic.Bool)
	resolver := z.serve(t)
	log := slog.New(slog.NewTextHandler(onWrite(func() { z.unready.Store(false) }), nil))
	for _, args := range []string{"--initial-cluster=me=http://a.example.test:2380", "--discovery-srv=example.test"} {
		z.unready.Store(true)
		got, err := mustLoad(t, me+args).AwaitPeers(t.Context(), resolver, log)
		if err != nil {
			t.Fatalf("%s: %v", args, err)
		}
		wantEqual(t, got["me"], []string{"http://a.example.test:2380"})
	}

	log = slog.New(slog.NewTextHandler(onWrite(func() { t.Fatal("it waits for a name that resolves to another address") }), nil))
	_, err := mustLoad(t, me+"--initial-cluster=me=http://b.example.test:2380").AwaitPeers(t.Context(), resolver, log)
	wantError(t, err, "but --initial-advertise-peer-urls is")
}

func TestAnyPrintedMembershipServesToJoin(t *testing.T) {
	const me = "--name=me --initial-advertise-peer-urls=http://127.0.0.1:1 --initial-cluster-state=existing --initial-cluster="
	own := []string{"http://127.0.0.1:1"}
	other := []string{"http://127.0.0.1:2"}
	for list, want := range map[string]map[string][]string{
		"me=http://127.0.0.1:1,=http://127.0.0.1:2":   {"me": own, other[0]: other},
		"me=http://127.0.0.1:1,me=http://127.0.0.1:2": {"me": own, other[0]: other},
		"=http://127.0.0.1:1,m0=http://127.0.0.1:2":   {"me": own, "m0": other},
	} {
		got, err := mustLoad(t, me+list).Peers(t.Context(), testZone.serve(t))
		if err != nil {
			t.Fatalf("%s: %v", list, err)
		}
		wantEqual(t, got, want)
	}
}
