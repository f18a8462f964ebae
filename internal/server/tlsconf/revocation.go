package tlsconf

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"math/big"
	"strings"
)

// revocations is a set of certificates.
type revocations map[certificateID]bool

// certificateID names a certificate. Each issuer numbers its own, so a serial
// number alone does not.
type certificateID struct{ issuer, serial string }

// identify compares issuers by their text and not by their bytes. Some tools
// encode the name afresh in a list, and a mismatch would admit a revoked caller.
func identify(issuer pkix.Name, serial *big.Int) certificateID {
	return certificateID{issuer: strings.ToLower(issuer.ToRDNSequence().String()), serial: serial.String()}
}

func (r revocations) has(cert *x509.Certificate) bool {
	return len(r) > 0 && r[identify(cert.Issuer, cert.SerialNumber)]
}

// parseCRL takes the lists at their word, whoever signed them: the file is the
// operator's, and all that it can do is refuse more.
func parseCRL(files [][]byte) (revocations, error) {
	lists := pemBlocks(files[0], "X509 CRL")
	if len(lists) == 0 {
		lists = files // The file is in DER.
	}
	revoked := revocations{}
	for _, der := range lists {
		list, err := x509.ParseRevocationList(der)
		// crypto/x509 has no error value for this.
		if err != nil && strings.Contains(err.Error(), "unsupported crl version") {
			return nil, errors.New("a list of version 1 cannot be read: reissue it as version 2, as docs/security.md shows")
		}
		if err != nil {
			return nil, err
		}
		for _, entry := range list.RevokedCertificateEntries {
			revoked[identify(list.Issuer, entry.SerialNumber)] = true
		}
	}
	return revoked, nil
}
