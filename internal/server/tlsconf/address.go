package tlsconf

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"slices"
	"strings"
)

// CheckAddress reports an error if the certificate that conn's client showed
// names hosts and the connection comes from none of them. It keeps a stolen
// peer certificate from being used elsewhere.
func CheckAddress(ctx context.Context, conn *tls.Conn) error {
	certs := conn.ConnectionState().PeerCertificates
	remote, isTCP := conn.RemoteAddr().(*net.TCPAddr)
	if len(certs) == 0 || !isTCP {
		return nil
	}
	cert := certs[0]
	if len(cert.IPAddresses)+len(cert.DNSNames) == 0 ||
		slices.ContainsFunc(cert.IPAddresses, remote.IP.Equal) ||
		namesResolveTo(ctx, cert, remote.IP) {
		return nil
	}
	return fmt.Errorf("connection from %s matches neither the certificate's addresses %v nor its names %q",
		remote.IP, cert.IPAddresses, cert.DNSNames)
}

func namesResolveTo(ctx context.Context, cert *x509.Certificate, ip net.IP) bool {
	if len(cert.DNSNames) == 0 {
		return false
	}
	// The reverse lookup is the only way to match a wildcard. A failed lookup
	// of either kind is simply not a match.
	hosts, _ := net.DefaultResolver.LookupAddr(ctx, ip.String())
	for _, name := range cert.DNSNames {
		if slices.ContainsFunc(hosts, func(host string) bool { return nameCovers(name, host) }) {
			return true
		}
	}
	for _, name := range cert.DNSNames {
		if strings.HasPrefix(name, "*.") {
			continue
		}
		if ips, _ := net.DefaultResolver.LookupIP(ctx, "ip", name); slices.ContainsFunc(ips, ip.Equal) {
			return true
		}
	}
	return false
}

// nameCovers lets a wildcard span several labels, as etcd does: a pod's
// reverse name is deeper than the wildcard in its certificate.
func nameCovers(name, host string) bool {
	name = strings.ToLower(name)
	host = strings.ToLower(strings.TrimSuffix(host, "."))
	if domain, wild := strings.CutPrefix(name, "*."); wild {
		return strings.HasSuffix(host, "."+domain)
	}
	return name == host
}
