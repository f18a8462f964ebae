package tlsconf

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"log/slog"
	"math/big"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// newIntermediate returns an authority under root, whose own serial number is 0x1000.
func newIntermediate(root *testbed.CA) tls.Certificate {
	return root.Issue("intermediate", func(c *x509.Certificate) {
		c.SerialNumber = big.NewInt(0x1000)
		c.IsCA = true
		c.BasicConstraintsValid = true
		c.KeyUsage = x509.KeyUsageCertSign | x509.KeyUsageCRLSign
	}).TLS
}

// clientUnder returns a client whose certificate has the given serial number.
// It shares its issuer's key, which is all the same to a handshake.
func clientUnder(t *testing.T, root *testbed.CA, issuer tls.Certificate, serial int64) *tls.Config {
	template := &x509.Certificate{
		SerialNumber: big.NewInt(serial),
		Subject:      pkix.Name{CommonName: "client"},
		NotBefore:    issuer.Leaf.NotBefore,
		NotAfter:     issuer.Leaf.NotAfter,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, issuer.Leaf.PublicKey, issuer.PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	return root.ClientTLS(testbed.Cert{TLS: tls.Certificate{Certificate: [][]byte{der, issuer.Leaf.Raw}, PrivateKey: issuer.PrivateKey}})
}

func writeList(t *testing.T, issuer *x509.Certificate, key crypto.PrivateKey, serial int64) string {
	der, err := x509.CreateRevocationList(rand.Reader, &x509.RevocationList{
		Number:                    big.NewInt(1),
		ThisUpdate:                issuer.NotBefore,
		NextUpdate:                issuer.NotAfter,
		RevokedCertificateEntries: []x509.RevocationListEntry{{SerialNumber: big.NewInt(serial), RevocationTime: issuer.NotBefore}},
	}, issuer, key.(crypto.Signer))
	if err != nil {
		t.Fatal(err)
	}
	return testbed.WriteFile(t, "revoked.crl", der)
}

func TestRevocationNamesAnIssuerAndASerial(t *testing.T) {
	root := testbed.NewCA(t)
	issuer := newIntermediate(root)
	byIssuer := writeList(t, issuer.Leaf, issuer.PrivateKey, 0x1000)
	byRoot := root.Revoke(testbed.Cert{TLS: issuer})

	// The same name, as a UTF8String where the certificate has a PrintableString.
	respelled := *issuer.Leaf
	name := asn1.RawValue{Tag: asn1.TagUTF8String, Bytes: []byte("Intermediate")}
	respelled.RawSubject, _ = asn1.Marshal(pkix.RDNSequence{{{Type: asn1.ObjectIdentifier{2, 5, 4, 3}, Value: name}}})

	for name, c := range map[string]struct {
		list    string
		serial  int64
		refusal string
	}{
		"the revoked client":                   {byIssuer, 0x1000, "revoked"},
		"its issuer has the same serial":       {byIssuer, 0x1001, ""},
		"its issuer is revoked":                {byRoot, 0x1001, "revoked"},
		"the list spells the issuer otherwise": {writeList(t, &respelled, issuer.PrivateKey, 0x1000), 0x1000, "revoked"},
	} {
		t.Run(name, func(t *testing.T) {
			opts := serving(root, root.Issue("server"))
			opts.CRLFile = c.list
			_, _, err := handshake(t, load(t, opts).Server(), clientUnder(t, root, issuer, c.serial))
			wantError(t, err, c.refusal)
		})
	}
}

func TestVersion1ListIsRefusedWithTheRemedy(t *testing.T) {
	_, err := Load(Options{CRLFile: "testdata/version1.crl", Logger: slog.New(slog.DiscardHandler)})
	wantError(t, err, "reissue it as version 2")
}
