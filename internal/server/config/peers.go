package config

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tenure-db/tenure/internal/address"
)

// errNotInDNS marks a failure that a change in DNS alone can put right.
var errNotInDNS = errors.New("DNS may not be ready")

// AwaitPeers is Peers, tried again for a while if the fault may be
// only that DNS lags. A pod's own name appears seconds after the pod starts.
func (c *Config) AwaitPeers(ctx context.Context, r *net.Resolver, log *slog.Logger) (map[string][]string, error) {
	deadline := time.Now().Add(address.DNSPatience)
	for pause := 100 * time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
		peers, err := c.Peers(ctx, r)
		if !errors.Is(err, errNotInDNS) || time.Now().After(deadline) {
			return peers, err
		}
		log.Warn("waiting for DNS", "error", err)
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Peers returns the peer URLs, by member name, of the cluster that a member
// with no data founds or joins. It checks that this member is among them.
// A member that has data must not depend on it: the settings may be stale by
// then, and DNS may be down. A nil resolver is the system's.
func (c *Config) Peers(ctx context.Context, r *net.Resolver) (map[string][]string, error) {
	switch {
	case c.discoveryService != "":
		return nil, fmt.Errorf("--%s: %s", c.discoveryService, noDiscovery)
	case c.DiscoverySRV != "":
		return c.discover(ctx, r)
	case c.Join:
		return c.joiningPeers(ctx, r)
	}
	for name, urls := range c.InitialCluster {
		if name == urls[0] {
			return nil, fmt.Errorf("--initial-cluster has no name for %s; every member of a new cluster needs one", name)
		}
	}
	return c.InitialCluster, c.checkListed(ctx, r)
}

// checkListed checks that --initial-cluster has this member's name at its URLs.
func (c *Config) checkListed(ctx context.Context, r *net.Resolver) error {
	listed, ok := c.InitialCluster[c.Name]
	if !ok {
		names := slices.Sorted(maps.Keys(c.InitialCluster))
		return fmt.Errorf("--initial-cluster has no member called %q (it has %q); check --name", c.Name, names)
	}
	same, unresolved := address.Match(ctx, r, listed, c.AdvertisePeerURLs)
	if same {
		return nil
	}
	err := fmt.Errorf("--initial-cluster has %q at %s, but --initial-advertise-peer-urls is %s",
		c.Name, strings.Join(listed, ","), strings.Join(c.AdvertisePeerURLs, ","))
	if unresolved != nil {
		return fmt.Errorf("%w (%w: %w)", err, errNotInDNS, unresolved)
	}
	return err
}

// joiningPeers finds this member by its URLs if its name does not tell. The list
// of a running cluster has no name for a member that has yet to start, and may
// have one name twice.
func (c *Config) joiningPeers(ctx context.Context, r *net.Resolver) (map[string][]string, error) {
	notByName := c.checkListed(ctx, r)
	if notByName == nil {
		return c.InitialCluster, nil
	}
	cluster := map[string][]string{}
	for name, urls := range c.InitialCluster {
		for _, u := range urls {
			key := name
			isOwn := slices.ContainsFunc(c.AdvertisePeerURLs, func(own string) bool { return address.Same(own, u) })
			switch {
			case isOwn && (name == c.Name || name == u):
				key = c.Name
			case name == c.Name:
				key = u
			}
			cluster[key] = append(cluster[key], u)
		}
	}
	if !address.SameSet(cluster[c.Name], c.AdvertisePeerURLs) {
		return nil, notByName
	}
	slices.Sort(cluster[c.Name])
	return cluster, nil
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
			return nil, fmt.Errorf("--discovery-srv: %w (%w)", err, errNotInDNS)
		}
		for _, t := range targets {
			peer := s.scheme + "://" + net.JoinHostPort(strings.TrimSuffix(t.Target, "."), strconv.Itoa(int(t.Port)))
			name := peer
			if own, _ := address.Among(ctx, r, peer, c.AdvertisePeerURLs); own {
				name = c.Name
			}
			cluster[name] = slices.Compact(append(cluster[name], peer))
		}
	}
	switch own := cluster[c.Name]; {
	case len(cluster) == 0:
		return nil, fmt.Errorf("--discovery-srv: there is no SRV record at %s (%w)", strings.Join(records, " or "), errNotInDNS)
	case len(own) == 0:
		return nil, fmt.Errorf("--discovery-srv: the records list %s, and none is this member's --initial-advertise-peer-urls, %s (%w)",
			strings.Join(slices.Sorted(maps.Keys(cluster)), ","), strings.Join(c.AdvertisePeerURLs, ","), errNotInDNS)
	case len(own) > 1:
		// The others would count this member once for each record.
		return nil, fmt.Errorf("--discovery-srv: this member has several records, %s; keep one", strings.Join(own, ","))
	}
	return cluster, nil
}
