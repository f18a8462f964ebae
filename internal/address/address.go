// Package address says when two URLs name the same endpoint.
//
// It only compares. URLs are stored as they were written, because the IDs of a
// cluster and its members are derived from that text.
package address

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

// DNSPatience is how long a member with no data waits for a name to resolve. It
// outlasts the 30 s for which Kubernetes remembers that a name had no address.
const DNSPatience = time.Minute

// Canonical returns one spelling for all the ways to write a URL's address and
// port. It returns any other text, such as a Unix socket's URL, as it is.
func Canonical(raw string) string {
	u, ok := parse(raw)
	if !ok {
		return raw
	}
	return u.scheme + "://" + net.JoinHostPort(strings.TrimSuffix(u.host, "."), u.port)
}

// Same reports whether two URLs differ only in spelling.
func Same(a, b string) bool { return Canonical(a) == Canonical(b) }

// SameSet reports whether two lists differ only in spelling and order.
func SameSet(a, b []string) bool { return slices.Equal(canonicalSet(a), canonicalSet(b)) }

func canonicalSet(urls []string) []string {
	set := make([]string, len(urls))
	for i, u := range urls {
		set[i] = Canonical(u)
	}
	slices.Sort(set)
	return slices.Compact(set)
}

// Among reports whether a URL is one of others, as spelled or by an address that
// both resolve to. An error means that it may yet be: a name that could have
// matched does not resolve. A nil resolver is the system's.
func Among(ctx context.Context, r *net.Resolver, u string, others []string) (bool, error) {
	if slices.ContainsFunc(others, func(other string) bool { return Same(u, other) }) {
		return true, nil
	}
	var unresolved error
	for _, other := range others {
		shared, err := shareAddress(ctx, r, u, other)
		if shared {
			return true, nil
		}
		unresolved = errors.Join(unresolved, err)
	}
	return false, unresolved
}

// Match reports whether each URL of either list is Among those of the other.
func Match(ctx context.Context, r *net.Resolver, a, b []string) (bool, error) {
	for _, pair := range [][2][]string{{a, b}, {b, a}} {
		for _, u := range pair[0] {
			if found, err := Among(ctx, r, u, pair[1]); !found {
				return false, err
			}
		}
	}
	return true, nil
}

func shareAddress(ctx context.Context, r *net.Resolver, rawA, rawB string) (bool, error) {
	a, okA := parse(rawA)
	b, okB := parse(rawB)
	if !okA || !okB || a.scheme != b.scheme || a.port != b.port {
		return false, nil
	}
	addrsA, errA := r.LookupNetIP(ctx, "ip", a.host)
	addrsB, errB := r.LookupNetIP(ctx, "ip", b.host)
	shared := slices.ContainsFunc(addrsA, func(x netip.Addr) bool {
		return slices.ContainsFunc(addrsB, func(y netip.Addr) bool { return x.Unmap() == y.Unmap() })
	})
	return shared, errors.Join(errA, errB)
}

type endpoint struct{ scheme, host, port string }

func parse(raw string) (endpoint, bool) {
	u, err := url.Parse(raw)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" {
		return endpoint{}, false
	}
	port, err := strconv.ParseUint(u.Port(), 10, 16)
	if err != nil {
		return endpoint{}, false
	}
	host := strings.ToLower(u.Hostname())
	if ip, err := netip.ParseAddr(u.Hostname()); err == nil {
		host = ip.Unmap().String()
	}
	return endpoint{u.Scheme, host, strconv.FormatUint(port, 10)}, true
}
