package links_test

import (
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// addLearner announces a learner at the given URL.
func addLearner(t *testing.T, client *clientv3.Client, peerURL string) (id uint64) {
	t.Helper()
	testbed.Eventually(t, "a learner to be added", func() error {
		added, err := client.MemberAddAsLearner(testbed.Context(t), []string{peerURL})
		if err == nil {
			id = added.Member.ID
		}
		return err
	})
	return id
}

// grow adds a member, which takes a snapshot, and promotes it, which takes a report.
func grow(t *testing.T, c *testbed.Cluster, prepare func(*testbed.Member)) *testbed.Member {
	t.Helper()
	client := c.Members[0].Client()
	m := c.NewMember()
	prepare(m)
	id := addLearner(t, client, m.PeerURL)
	m.Start()
	testbed.Eventually(t, "the promotion", func() error {
		_, err := client.MemberPromote(testbed.Context(t), id)
		return err
	})
	if m.Metric("etcd_network_snapshot_receive_success") == 0 {
		t.Error("the new member took no snapshot")
	}
	return m
}

func lead(t *testing.T, c *testbed.Cluster, m *testbed.Member, among ...*testbed.Member) {
	t.Helper()
	testbed.Eventually(t, m.Name+" to lead", func() error {
		_, err := c.Leader(among...).Client().MoveLeader(testbed.Context(t), m.ID())
		return err
	})
}

func TestMemberThatNobodyCanDialJoinsServesAndLeads(t *testing.T) {
	c := layOut(t, testbed.Options{TLS: true})
	c.Start()
	hidden := grow(t, c, func(m *testbed.Member) { m.PeerURL = "https://" + testbed.Addr(t) })
	wantService(t, c.Members...)
	lead(t, c, hidden)
	wantService(t, c.Members...)

	// It must also find a leader that joined while it was away.
	hidden.Stop()
	newcomer := grow(t, c, func(*testbed.Member) {})
	lead(t, c, newcomer, c.Others(hidden)...)
	hidden.Start()
	wantService(t, hidden, newcomer)
}

func TestMemberThatWasDownFindsOneThatHasMoved(t *testing.T) {
	c := layOut(t, testbed.Options{})
	first, moved, away := c.Members[0], c.Members[1], c.Members[2]
	oldAddress := behindRelay(t, moved)
	c.Start()
	away.Stop()

	moved.PeerURL = "http://" + oldAddress.target
	id := moved.ID()
	testbed.Eventually(t, "the update", func() error {
		_, err := first.Client().MemberUpdate(testbed.Context(t), id, []string{moved.PeerURL})
		return err
	})
	oldAddress.stop()
	moved.Restart()
	lead(t, c, moved, first, moved)
	first.Kill()

	away.Start()
	wantService(t, moved, away)
}

func TestClusterFormsAtSecondURLsWhenTheFirstHangUp(t *testing.T) {
	c := layOut(t, testbed.Options{})
	initial := ""
	for _, m := range c.Members {
		// The list is sorted, and a relay to nowhere accepts and hangs up.
		dead := &relay{t: t, address: testbed.Addr(t), target: testbed.Addr(t)}
		dead.start()
		t.Cleanup(dead.stop)
		urls := []string{"http://" + dead.address, "http://localhost:" + m.PeerURL[len("http://127.0.0.1:"):]}
		m.Flags = append(m.Flags, "--initial-advertise-peer-urls="+urls[0]+","+urls[1])
		initial += fmt.Sprintf(",%s=%s,%[1]s=%[3]s", m.Name, urls[0], urls[1])
	}
	for _, m := range c.Members {
		m.Flags = append(m.Flags, "--initial-cluster="+initial[1:])
	}
	c.Start()
	wantService(t, c.Members...)
}

// behindWebProxy moves a member that has not started behind an HTTP/1.1 reverse
// proxy. If the cluster has TLS, the proxy ends it and starts its own.
func behindWebProxy(t *testing.T, c *testbed.Cluster, m *testbed.Member) {
	target, err := url.Parse(m.PeerURL)
	check(t, err)
	reverse := httputil.NewSingleHostReverseProxy(target)
	reverse.ErrorLog = log.New(io.Discard, "", 0)
	server := httptest.NewUnstartedServer(reverse)
	server.Config.ErrorLog = reverse.ErrorLog
	t.Cleanup(server.Close)
	if c.CA == nil {
		server.Start()
	} else {
		secure := c.CA.ClientTLS(m.Cert)
		reverse.Transport = &http.Transport{TLSClientConfig: secure}
		cert, err := tls.LoadX509KeyPair(m.Cert.CertFile, m.Cert.KeyFile)
		check(t, err)
		server.TLS = &tls.Config{Certificates: []tls.Certificate{cert}}
		server.StartTLS()
	}
	m.PeerURL = server.URL
}

func TestClusterFormsAndGrowsBehindWebProxies(t *testing.T) {
	inParallel(t)
	for _, secure := range []bool{false, true} {
		t.Run(fmt.Sprint("TLS=", secure), func(t *testing.T) {
			c := layOut(t, testbed.Options{TLS: secure})
			for _, m := range c.Members {
				behindWebProxy(t, c, m)
			}
			c.Start()
			grow(t, c, func(m *testbed.Member) { behindWebProxy(t, c, m) })
			wantService(t, c.Members...)
		})
	}
}

func TestLearnerWhoseURLAnswers403StopsNobody(t *testing.T) {
	c := layOut(t, testbed.Options{})
	c.Start()
	stranger := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusForbidden)
	}))
	stranger.Config.Protocols = new(http.Protocols)
	stranger.Config.Protocols.SetHTTP1(true)
	stranger.Config.Protocols.SetUnencryptedHTTP2(true)
	stranger.Start()
	t.Cleanup(stranger.Close)

	addLearner(t, c.Client(), stranger.URL)
	for _, m := range c.Members {
		m.WaitLog("403")
	}
	wantService(t, c.Members...)
}
