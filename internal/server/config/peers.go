package config

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// Peers returns the peer URLs, by member name, of the cluster that a member
// with no data founds or joins. It checks that this member is among them.
// A member that has data must not depend on it: the settings may be stale by
// then, and DNS may be down. A nil resolver is the system's.
func (c *Config) Peers(ctx context.Context, r *net.Resolver) (map[string][]string, error) {
	if c.DiscoverySRV != "" {
		return c.discover(ctx, r)
	}
	listed, ok := c.InitialCluster[c.Name]
	if !ok {
		names := slices.Sorted(maps.Keys(c.InitialCluster))
		return nil, fmt.Errorf("--initial-cluster has no member called %q (it has %q); check --name", c.Name, names)
	}
	if !allAmong(ctx, r, listed, c.AdvertisePeerURLs) || !allAmong(ctx, r, c.AdvertisePeerURLs, listed) {
		return nil, fmt.Errorf("--initial-cluster has %q at %s, but --initial-advertise-peer-urls is %s",
			c.Name, strings.Join(listed, ","), strings.Join(c.AdvertisePeerURLs, ","))
	}
	return c.InitialCluster, nil
}

// discover reads the members from SRV records. Every member must arrive at the
// same list, so a lookup that fails is an error, and a target is listed even if
// it has no address yet. Others go by their URL until they publish their names.
func (c *Config) discover(ctx context.Context, r *net.Resolver) (map[string][]string, error) {
	cluster := map[string][]string{}
	var records []string
	for _, s := range []struct{ scheme, service string }{{"https", "etcd-server-ssl"}, {"http", "etcd-server"}} {
		if c.DiscoverySRVName != "" {
			s.service += "-" + c.DiscoverySRVName
		}
		record := "_" + s.service + "._tcp." + c.DiscoverySRV
		records = append(records, record)
		_, targets, err := r.LookupSRV(ctx, "", "", record)
		if dnsErr, ok := errors.AsType[*net.DNSError](err); err != nil && (!ok || !dnsErr.IsNotFound) {
			return nil, fmt.Errorf("--discovery-srv: %w", err)
		}
		for _, t := range targets {
			peer := s.scheme + "://" + net.JoinHostPort(strings.TrimSuffix(t.Target, "."), strconv.Itoa(int(t.Port)))
			name := peer
			if allAmong(ctx, r, []string{peer}, c.AdvertisePeerURLs) {
				name = c.Name
			}
			cluster[name] = slices.Compact(append(cluster[name], peer))
		}
	}
	switch own := cluster[c.Name]; {
	case len(cluster) == 0:
		return nil, fmt.Errorf("--discovery-srv: there is no SRV record at %s", strings.Join(records, " or "))
	case len(own) == 0:
		return nil, fmt.Errorf("--discovery-srv: the records list %s, and none is this member's --initial-advertise-peer-urls, %s",
			strings.Join(slices.Sorted(maps.Keys(cluster)), ","), strings.Join(c.AdvertisePeerURLs, ","))
	case len(own) > 1:
		// The others would count this member once for each record.
		return nil, fmt.Errorf("--discovery-srv: this member has several records, %s; keep one", strings.Join(own, ","))
	}
	return cluster, nil
}

// allAmong reports whether each of urls is one of others, as written or by the
// address that it resolves to.
func allAmong(ctx context.Context, r *net.Resolver, urls, others []string) bool {
	for _, u := range urls {
		if !slices.Contains(others, u) && !slices.ContainsFunc(others, func(o string) bool { return sameEndpoint(ctx, r, u, o) }) {
			return false
		}
	}
	return true
}

func sameEndpoint(ctx context.Context, r *net.Resolver, rawA, rawB string) bool {
	a, errA := url.Parse(rawA)
	b, errB := url.Parse(rawB)
	if errA != nil || errB != nil || isUnix(*a) || a.Scheme != b.Scheme || a.Port() != b.Port() {
		return false
	}
	// A name that does not resolve has no address to share.
	addrsA, _ := r.LookupNetIP(ctx, "ip", a.Hostname())
	addrsB, _ := r.LookupNetIP(ctx, "ip", b.Hostname())
	return slices.ContainsFunc(addrsA, func(x netip.Addr) bool {
		return slices.ContainsFunc(addrsB, func(y netip.Addr) bool { return x.Unmap() == y.Unmap() })
	})
}
