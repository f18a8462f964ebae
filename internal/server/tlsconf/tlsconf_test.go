package tlsconf

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func load(t *testing.T, opts Options) *Source {
	t.Helper()
	opts.Logger = slog.New(slog.DiscardHandler)
	s, err := Load(opts)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func serving(ca *testbed.CA, cert testbed.Cert) Options {
	return Options{CertFile: cert.CertFile, KeyFile: cert.KeyFile, TrustedCAFile: ca.File}
}

// handshake connects over loopback and returns both ends, with the server's verdict.
func handshake(t *testing.T, server, client *tls.Config) (accepted, dialed *tls.Conn, err error) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	out, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer out.Close()
	in, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	client.ServerName = "127.0.0.1"
	accepted, dialed = tls.Server(in, server), tls.Client(out, client)
	done := make(chan struct{})
	go func() {
		defer close(done)
		_, _ = io.Copy(io.Discard, dialed)
	}()
	err = accepted.HandshakeContext(t.Context())
	_ = in.Close()
	<-done
	return accepted, dialed, err
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if text == "" && err != nil || text != "" && (err == nil || !strings.Contains(err.Error(), text)) {
		t.Errorf("got error %v, want %q", err, text)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func overwrite(t *testing.T, path string, data []byte) {
	t.Helper()
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
}

func TestServerAdmitsOnlyWhatThePolicyAllows(t *testing.T) {
	ca := testbed.NewCA(t)
	server, alice, revoked := ca.Issue("server"), ca.Issue("alice"), ca.Issue("mallory")
	derCRL := ca.Revoke(revoked)
	pemCRL := testbed.WriteFile(t, "crl.pem", pem.EncodeToMemory(&pem.Block{Type: "X509 CRL", Bytes: read(t, derCRL)}))
	tls12 := func(suite uint16) *tls.Config {
		c := ca.ClientTLS(alice)
		c.MaxVersion, c.CipherSuites = tls.VersionTLS12, []uint16{suite}
		return c
	}
	const aes, chacha = tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, tls.TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256
	for name, c := range map[string]struct {
		edit    func(*Options)
		client  *tls.Config
		refusal string
	}{
		"no CA, no certificate": {func(o *Options) { o.TrustedCAFile = "" }, ca.ClientTLS(), ""},
		"no certificate":        {func(*Options) {}, ca.ClientTLS(), "didn't provide a certificate"},
		"not revoked":           {func(o *Options) { o.CRLFile = derCRL }, ca.ClientTLS(alice), ""},
		"revoked in DER":        {func(o *Options) { o.CRLFile = derCRL }, ca.ClientTLS(revoked), "revoked"},
		"revoked in PEM":        {func(o *Options) { o.CRLFile = pemCRL }, ca.ClientTLS(revoked), "revoked"},
		"allowed name":          {func(o *Options) { o.AllowedCNs = []string{"bob", "alice"} }, ca.ClientTLS(alice), ""},
		"other name":            {func(o *Options) { o.AllowedCNs = []string{"bob"} }, ca.ClientTLS(alice), `"alice" is not among`},
		"allowed host":          {func(o *Options) { o.AllowedHostnames = []string{"127.0.0.1"} }, ca.ClientTLS(alice), ""},
		"other host":            {func(o *Options) { o.AllowedHostnames = []string{"db.test"} }, ca.ClientTLS(alice), "none of the allowed hosts"},
		"allowed suite":         {func(o *Options) { o.CipherSuites = []uint16{aes} }, tls12(aes), ""},
		"other suite":           {func(o *Options) { o.CipherSuites = []uint16{aes} }, tls12(chacha), "no cipher suite"},
		"old version":           {func(o *Options) { o.MinVersion = tls.VersionTLS13 }, tls12(aes), "unsupported versions"},
	} {
		t.Run(name, func(t *testing.T) {
			opts := serving(ca, server)
			c.edit(&opts)
			_, _, err := handshake(t, load(t, opts).Server(), c.client)
			wantError(t, err, c.refusal)
		})
	}
}

func TestHalfReplacedPairKeepsTheOldCertificate(t *testing.T) {
	ca := testbed.NewCA(t)
	old, next := ca.Issue("old"), ca.Issue("next")
	source := load(t, serving(ca, old))
	served := func() string {
		_, client, err := handshake(t, source.Server(), source.Client(""))
		if err != nil {
			t.Fatal(err)
		}
		return client.ConnectionState().PeerCertificates[0].Subject.CommonName
	}
	overwrite(t, old.CertFile, read(t, next.CertFile))
	if got := served(); got != "old" {
		t.Errorf("with a new certificate and the old key, served %q", got)
	}
	overwrite(t, old.KeyFile, read(t, next.KeyFile))
	if got := served(); got != "next" {
		t.Errorf("with both files replaced, served %q", got)
	}
}

func TestDamagedRevocationListStillRefuses(t *testing.T) {
	ca := testbed.NewCA(t)
	client := ca.Issue("client")
	opts := serving(ca, ca.Issue("server"))
	opts.CRLFile = ca.Revoke(client)
	source := load(t, opts)
	overwrite(t, opts.CRLFile, nil)
	_, _, err := handshake(t, source.Server(), ca.ClientTLS(client))
	wantError(t, err, "revoked")
}

func TestLoadNamesTheMistake(t *testing.T) {
	ca := testbed.NewCA(t)
	a, b := ca.Issue("a"), ca.Issue("b")
	missing := filepath.Join(t.TempDir(), "missing.pem")
	for text, opts := range map[string]Options{
		"both files are needed": {CertFile: a.CertFile},
		"does not match":        {CertFile: a.CertFile, KeyFile: b.KeyFile},
		missing:                 {TrustedCAFile: missing},
		"no PEM certificate":    {TrustedCAFile: a.KeyFile},
		"revocation list in":    {CRLFile: a.CertFile},
		"need a trusted CA":     {AllowedCNs: []string{"a"}},
	} {
		opts.Logger = slog.New(slog.DiscardHandler)
		_, err := Load(opts)
		wantError(t, err, text)
	}
}

func TestCertificateMustNameTheAddressItComesFrom(t *testing.T) {
	ca := testbed.NewCA(t)
	source := load(t, serving(ca, ca.Issue("server")))
	for _, c := range []struct {
		ips     []net.IP
		refusal string
	}{
		{nil, ""},
		{[]net.IP{net.IPv4(127, 0, 0, 1)}, ""},
		{[]net.IP{net.IPv4(127, 0, 0, 9)}, "matches neither"},
	} {
		cert := ca.Issue("peer", func(x *x509.Certificate) { x.IPAddresses, x.DNSNames = c.ips, nil })
		accepted, _, err := handshake(t, source.Server(), ca.ClientTLS(cert))
		if err != nil {
			t.Fatal(err)
		}
		wantError(t, CheckAddress(t.Context(), accepted), c.refusal)
	}
}

func TestWildcardCoversOnlyNamesBelowIt(t *testing.T) {
	for host, want := range map[string]bool{"a.db.test.": true, "A.b.DB.test": true, "db.test": false, "evildb.test": false} {
		if got := nameCovers("*.db.test", host); got != want {
			t.Errorf("*.db.test covers %s: got %v", host, got)
		}
	}
}

func TestSelfSignedPairIsKeptUntilItExpires(t *testing.T) {
	dir := t.TempDir()
	generate := func(validity time.Duration) string {
		certFile, _, err := SelfSigned(dir, []string{"127.0.0.1"}, validity)
		if err != nil {
			t.Fatal(err)
		}
		return string(read(t, certFile))
	}
	expired, fresh, again := generate(-time.Minute), generate(time.Hour), generate(time.Hour)
	if fresh == expired || again != fresh {
		t.Errorf("expired one replaced: %v; valid one kept: %v", fresh != expired, again == fresh)
	}
}
