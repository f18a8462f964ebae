package testbed

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// CA is a certificate authority that lasts for one test.
type CA struct {
	// File holds its certificate, as PEM.
	File string

	t    testing.TB
	root Cert
}

// Cert is a certificate and its ECDSA P-256 key, in PEM files and in memory.
type Cert struct {
	CertFile, KeyFile string
	TLS               tls.Certificate
}

// NewCA creates a certificate authority.
func NewCA(t testing.TB) *CA {
	t.Helper()
	root := sign(t, nil, &x509.Certificate{
		Subject:               pkix.Name{CommonName: "test CA " + rand.Text()},
		NotBefore:             time.Now().Add(-time.Hour),
		NotAfter:              time.Now().Add(24 * time.Hour),
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	})
	return &CA{File: root.CertFile, t: t, root: root}
}

// Issue signs a certificate for a client or a server on loopback. Each edit may
// change the template first, to expire it or to give it other names.
func (ca *CA) Issue(commonName string, edits ...func(*x509.Certificate)) Cert {
	ca.t.Helper()
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: commonName},
		NotBefore:   ca.root.TLS.Leaf.NotBefore,
		NotAfter:    ca.root.TLS.Leaf.NotAfter,
		DNSNames:    []string{"localhost"},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, edit := range edits {
		edit(template)
	}
	return sign(ca.t, &ca.root, template)
}

// ClientTLS returns settings that trust this authority and present the given certificates.
func (ca *CA) ClientTLS(certs ...Cert) *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}
	config.RootCAs.AddCert(ca.root.TLS.Leaf)
	for _, cert := range certs {
		config.Certificates = append(config.Certificates, cert.TLS)
	}
	return config
}

// Revoke returns the path of a new DER revocation list that names certs.
func (ca *CA) Revoke(certs ...Cert) string {
	ca.t.Helper()
	root := ca.root.TLS.Leaf
	list := &x509.RevocationList{Number: root.SerialNumber, ThisUpdate: root.NotBefore, NextUpdate: root.NotAfter}
	for _, cert := range certs {
		list.RevokedCertificateEntries = append(list.RevokedCertificateEntries,
			x509.RevocationListEntry{SerialNumber: cert.TLS.Leaf.SerialNumber, RevocationTime: root.NotBefore})
	}
	der, err := x509.CreateRevocationList(rand.Reader, list, root, ca.root.TLS.PrivateKey.(*ecdsa.PrivateKey))
	must(ca.t, err)
	return WriteFile(ca.t, "revoked.crl", der)
}

// sign makes a key and a certificate for it, self-signed if issuer is nil.
func sign(t testing.TB, issuer *Cert, template *x509.Certificate) Cert {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	parent := template
	parentKey := any(key)
	if issuer != nil {
		parent = issuer.TLS.Leaf
		parentKey = issuer.TLS.PrivateKey
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), parentKey)
	must(t, err)
	keyDER, err := x509.MarshalECPrivateKey(key)
	must(t, err)
	cert := Cert{
		CertFile: WriteFile(t, "cert.pem", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})),
		KeyFile:  WriteFile(t, "key.pem", pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: keyDER})),
	}
	cert.TLS, err = tls.LoadX509KeyPair(cert.CertFile, cert.KeyFile)
	must(t, err)
	return cert
}

// WriteFile writes a file in a new temporary directory and returns its path.
func WriteFile(t testing.TB, name string, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	must(t, os.WriteFile(path, content, 0o600))
	return path
}
