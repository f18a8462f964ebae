package serving_test

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func copyFile(t *testing.T, to, from string) {
	t.Helper()
	if err := os.WriteFile(to, must(os.ReadFile(from)), 0o600); err != nil {
		t.Fatal(err)
	}
}

// tryTLS makes a new connection and returns its state once it has carried a request.
func tryTLS(m *testbed.Member, settings *tls.Config) (*tls.ConnectionState, error) {
	client := http.Client{Timeout: testbed.Patience, Transport: &http.Transport{TLSClientConfig: settings, DisableKeepAlives: true}}
	response, err := client.Get(m.ClientURL + "/version")
	if err != nil {
		return nil, err
	}
	return response.TLS, response.Body.Close()
}

func wantTLS(t *testing.T, what string, m *testbed.Member, settings *tls.Config, admitted bool) {
	t.Helper()
	_, webErr := tryTLS(m, settings)
	conn := must(grpc.NewClient(hostOf(m.ClientURL), grpc.WithTransportCredentials(credentials.NewTLS(settings))))
	defer conn.Close()
	_, callErr := pb.NewMaintenanceClient(conn).Status(testbed.Context(t), &pb.StatusRequest{})
	if (webErr == nil) != admitted || (callErr == nil) != admitted {
		t.Errorf("%s: want admitted=%v; HTTP: %v; gRPC: %v", what, admitted, webErr, callErr)
	}
}

func TestEveryProtocolSharesOneTLSPort(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{TLS: true})
	m := c.Members[0]
	put(t, m.Client(), "k", "v")
	for _, h2 := range []bool{false, true} {
		w := web{t, &http.Client{Transport: &http.Transport{TLSClientConfig: c.CA.ClientTLS(c.ClientCert), ForceAttemptHTTP2: h2}}, m.ClientURL}
		w.post("/v3/kv/range", `{"key":"aw=="}`).want(t, 200, `"value":"dg=="`)
		response := w.open("GET", "/health", nil)
		if _ = response.Body.Close(); (response.ProtoMajor == 2) != h2 {
			t.Errorf("offering h2=%v gave %s", h2, response.Proto)
		}
	}

	// A proxy offers both protocols and then sends gRPC.
	settings := c.CA.ClientTLS(c.ClientCert)
	settings.NextProtos = []string{"h2", "http/1.1"}
	conn := must(grpc.NewClient(hostOf(m.ClientURL), grpc.WithTransportCredentials(credentials.NewTLS(settings))))
	defer conn.Close()
	if got, err := pb.NewKVClient(conn).Range(testbed.Context(t), &pb.RangeRequest{Key: []byte("k")}); err != nil || got.Count != 1 {
		t.Errorf("gRPC through net/http: %v, %v", got, err)
	}

	webOf(t, "http://"+hostOf(m.ClientURL)).get("/health").want(t, 400, "needs TLS")
	wantTLS(t, "no certificate", m, c.CA.ClientTLS(), false)
	wantTLS(t, "another CA's certificate", m, c.CA.ClientTLS(testbed.NewCA(t).Issue("stranger")), false)
}

func TestCertificatesCAAndCRLChangeWithoutARestart(t *testing.T) {
	t.Parallel()
	c := testbed.New(t, testbed.Options{TLS: true})
	m, next := c.Members[0], testbed.NewCA(t)
	trusted, crl, leaver := testbed.WriteFile(t, "ca.pem", must(os.ReadFile(c.CA.File))), c.CA.Revoke(), c.CA.Issue("leaver")
	m.Flags = append(m.Flags, "--trusted-ca-file="+trusted, "--client-crl-file="+crl)
	c.Start()
	lasting := m.Client()
	put(t, lasting, "k", "before")

	wantTLS(t, "before revocation", m, c.CA.ClientTLS(leaver), true)
	copyFile(t, crl, c.CA.Revoke(leaver))
	wantTLS(t, "after revocation", m, c.CA.ClientTLS(leaver), false)
	copyFile(t, crl, c.CA.Revoke())

	renewed := next.Issue("renewed")
	copyFile(t, m.Cert.CertFile, renewed.CertFile)
	wantTLS(t, "with the key not yet replaced", m, c.CA.ClientTLS(c.ClientCert), true)
	awaitMetric(t, m, "tenure_tls_reload_failures_total", positive)
	copyFile(t, m.Cert.KeyFile, renewed.KeyFile)
	wantTLS(t, "new server certificate", m, next.ClientTLS(c.ClientCert), true)

	wantTLS(t, "new CA, not yet trusted", m, next.ClientTLS(renewed), false)
	copyFile(t, trusted, next.File)
	wantTLS(t, "new CA", m, next.ClientTLS(renewed), true)
	wantTLS(t, "old CA", m, next.ClientTLS(c.ClientCert), false)
	put(t, lasting, "k", "after")
}

func TestVersionsAndSuitesFollowTheFlags(t *testing.T) {
	t.Parallel()
	const suite = tls.TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384
	c := testbed.Start(t, testbed.Options{TLS: true, Flags: []string{"--tls-max-version=TLS1.2", "--cipher-suites=" + tls.CipherSuiteName(suite)}})
	state, err := tryTLS(c.Members[0], c.CA.ClientTLS(c.ClientCert))
	if err != nil || state.Version != tls.VersionTLS12 || state.CipherSuite != suite {
		t.Fatalf("negotiated %+v, %v", state, err)
	}
}

func TestPeerWithTheWrongCertificateJoinsOnceItIsReplaced(t *testing.T) {
	t.Parallel()
	elsewhere := func(x *x509.Certificate) { x.DNSNames, x.IPAddresses = nil, []net.IP{net.IPv4(127, 0, 0, 9)} }
	for reason, issue := range map[string]func(*testbed.CA) testbed.Cert{
		"not among the allowed": func(ca *testbed.CA) testbed.Cert { return ca.Issue("stranger") },
		"matches neither":       func(ca *testbed.CA) testbed.Cert { return ca.Issue("peer", elsewhere) },
		"unknown authority":     func(*testbed.CA) testbed.Cert { return testbed.NewCA(t).Issue("peer") },
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			c := testbed.New(t, testbed.Options{Size: 2, TLS: true, Flags: []string{"--peer-cert-allowed-cn=peer"}})
			host, guest, wrong := c.Members[0], c.Members[1], issue(c.CA)
			host.Cert, guest.Cert = c.CA.Issue("peer"), c.CA.Issue("peer")
			guest.Flags = append(guest.Flags, "--peer-client-cert-file="+wrong.CertFile, "--peer-client-key-file="+wrong.KeyFile)
			host.Launch()
			guest.Launch()
			host.WaitLog(reason)
			web{t, c.HTTP(), host.ClientURL}.get("/health").want(t, 503, "")

			copyFile(t, wrong.CertFile, guest.Cert.CertFile)
			copyFile(t, wrong.KeyFile, guest.Cert.KeyFile)
			guest.WaitReady()
			put(t, guest.Client(), "k", "v")
		})
	}
}

func TestAutoTLSSecuresACluster(t *testing.T) {
	t.Parallel()
	c := testbed.New(t, testbed.Options{Size: 2})
	peers := []string{"https://" + testbed.Addr(t), "https://" + testbed.Addr(t)}
	secure := "https://" + testbed.Addr(t)
	for i, m := range c.Members {
		m.PeerURL = peers[i]
		m.Flags = []string{"--peer-auto-tls", "--listen-peer-urls=" + peers[i]}
	}
	first := c.Members[0]
	first.Flags = append(first.Flags, "--auto-tls", "--listen-client-urls="+first.ClientURL+","+secure)
	c.Start()

	pinned := x509.NewCertPool()
	pinned.AppendCertsFromPEM(must(os.ReadFile(filepath.Join(first.DataDir, "fixtures", "client", "cert.pem"))))
	first.Restart()
	config := testbed.ClientConfig(secure)
	config.TLS = &tls.Config{RootCAs: pinned}
	put(t, testbed.Connect(t, config), "k", "v")
}

func TestTLSMistakeStopsTheStartAndNamesItself(t *testing.T) {
	t.Parallel()
	ca := testbed.NewCA(t)
	a, b := ca.Issue("a"), ca.Issue("b")
	for text, flags := range map[string][]string{
		"cert-file":               {"--listen-client-urls=https://" + testbed.Addr(t)},
		"does not match":          {"--listen-client-urls=https://" + testbed.Addr(t), "--cert-file=" + a.CertFile, "--key-file=" + b.KeyFile},
		"--peer-client-cert-auth": {"--listen-peer-urls=https://" + testbed.Addr(t), "--peer-auto-tls", "--peer-client-cert-auth"},
	} {
		m := testbed.New(t, testbed.Options{Flags: flags}).Members[0]
		m.Launch()
		if output, err := m.Output(); err == nil || !strings.Contains(output, text) {
			t.Errorf("%v: exit %v, want a failure that mentions %q:\n%s", flags, err, text, output)
		}
		if entries, _ := os.ReadDir(m.DataDir); len(entries) > 0 {
			t.Errorf("%v: the data directory was written to", flags)
		}
	}
}
