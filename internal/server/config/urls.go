package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/tenure-db/tenure/internal/address"
)

func isUnix(u url.URL) bool   { return u.Scheme == "unix" || u.Scheme == "unixs" }
func isSecure(u url.URL) bool { return u.Scheme == "https" || u.Scheme == "unixs" }

var login = regexp.MustCompile(`^(\s*\w+://)?.*:.*@`)

// hideLogins returns a setting's text without any NAME:PASSWORD@, for an error to
// quote. A password may hold any character, so all up to the last @ goes.
func hideLogins(text string) string { return login.ReplaceAllString(text, "${1}***@") }

func parseURL(s string) (url.URL, error) {
	u, err := url.Parse(s)
	if err != nil || u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return url.URL{}, fmt.Errorf("%q is not a URL of the form http://HOST:PORT", s)
	}
	switch {
	case isUnix(*u):
		if u.Opaque != "" { // unix:relative/path
			u.Host = ""
			u.Path = u.Opaque
			u.Opaque = ""
			u.OmitHost = true
		}
		if u.Host+u.Path == "" {
			return url.URL{}, fmt.Errorf("%q names no socket", s)
		}
	case u.Scheme != "http" && u.Scheme != "https":
		return url.URL{}, fmt.Errorf("%q must start with http://, https://, unix:// or unixs://", s)
	case u.Path != "" && u.Path != "/":
		return url.URL{}, fmt.Errorf("%q must not have a path", s)
	default:
		u.Path = ""
		if _, err := strconv.ParseUint(u.Port(), 10, 16); err != nil || u.Hostname() == "" {
			return url.URL{}, fmt.Errorf("%q needs a host and a port from 0 to 65535", s)
		}
	}
	return *u, nil
}

func parseURLs(s string) ([]url.URL, error) {
	var urls []url.URL
	for _, item := range split(s) {
		u, err := parseURL(item)
		if err != nil && login.MatchString(s) {
			return nil, errors.New("want URLs of the form http://HOST:PORT, with no name or password in them")
		}
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(urls, func(other url.URL) bool { return address.Same(other.String(), u.String()) }) {
			urls = append(urls, u)
		}
	}
	if len(urls) == 0 {
		return nil, errors.New("want at least one URL")
	}
	slices.SortFunc(urls, func(a, b url.URL) int { return strings.Compare(a.String(), b.String()) })
	return urls, nil
}

// listenURLs refuses host names, because what a name resolves to can change
// which networks reach the server.
func listenURLs(p *[]url.URL) value {
	return parsed(kindURLs, p, func(s string) ([]url.URL, error) {
		urls, err := parseURLs(s)
		for _, u := range urls {
			if _, err := netip.ParseAddr(u.Hostname()); err != nil && !isUnix(u) && u.Hostname() != "localhost" {
				return nil, fmt.Errorf("listening needs an IP address or localhost, not %q", u.Hostname())
			}
		}
		return urls, err
	})
}

func advertisedURLs(p *[]string) value {
	return parsed(kindURLs, p, func(s string) ([]string, error) {
		urls, err := parseURLs(s)
		var out []string
		for _, u := range urls {
			out = append(out, u.String())
		}
		return out, err
	})
}

// ParseCluster reads the syntax of --initial-cluster, NAME=URL,NAME=URL. A
// name that is repeated gets several URLs, sorted. etcd's tools print no name for
// a member that has yet to start, which therefore goes by its URL.
func ParseCluster(s string) (map[string][]string, error) {
	cluster := map[string][]string{}
	owners := map[string]string{}
	for _, item := range split(s) {
		name, raw, ok := strings.Cut(item, "=")
		name = strings.TrimSpace(name)
		if !ok {
			return nil, fmt.Errorf("%q is not of the form NAME=URL", item)
		}
		u, err := parseURL(strings.TrimSpace(raw))
		if err != nil {
			return nil, err
		}
		name = cmp.Or(name, u.String())
		endpoint := address.Canonical(u.String())
		owner, taken := owners[endpoint]
		if owner == name {
			continue
		}
		if taken {
			return nil, fmt.Errorf("%q and %q have the same URL, %s", owner, name, &u)
		}
		owners[endpoint] = name
		cluster[name] = append(cluster[name], u.String())
		slices.Sort(cluster[name])
	}
	if len(cluster) == 0 {
		return nil, errors.New("want at least one NAME=URL")
	}
	return cluster, nil
}

// reachableAt gives the URLs at which listeners can be reached. A wildcard
// address is only known to be reachable from this machine, so it becomes
// localhost, and guessed reports that.
func reachableAt(listen []url.URL) (urls []string, guessed bool) {
	for _, u := range listen {
		if addr, err := netip.ParseAddr(u.Hostname()); err == nil && addr.IsUnspecified() {
			u.Host = net.JoinHostPort("localhost", u.Port())
			guessed = true
		}
		urls = append(urls, u.String())
	}
	slices.Sort(urls)
	return slices.Compact(urls), guessed
}
