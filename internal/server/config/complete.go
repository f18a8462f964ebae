package config

import (
	"cmp"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"
)

const minWatchProgressInterval = 100 * time.Millisecond

// complete derives what was left out and refuses what contradicts itself.
func (d *draft) complete() error {
	d.fillDefaults()
	d.fillAddresses()
	d.dropUnknownTokenOptions()
	if d.DiscoverySRV == "" && d.DiscoverySRVName != "" {
		d.ignored = append(d.ignored, "discovery-srv-name")
	}
	if len(d.ignored) > 0 {
		slices.Sort(d.ignored)
		d.warnf("these settings have no effect in Tenure: %s", strings.Join(slices.Compact(d.ignored), ", "))
	}
	return errors.Join(
		d.checkCluster(),
		d.checkJoining(),
		d.checkFollowing(),
		d.fillCompaction(),
		d.checkTLS("", d.ClientTLS, slices.Concat(d.ListenClientURLs, d.ListenClientHTTPURLs), d.ListenMetricsURLs),
		d.checkTLS("peer-", d.PeerTLS, d.ListenPeerURLs, nil),
		d.checkTLSVersions(),
		d.checkDiagnostics(),
		d.checkAudit(),
	)
}

// fillDefaults covers the settings for which zero stands for the default.
func (d *draft) fillDefaults() {
	def := newLoader().Config
	d.DataDir = cmp.Or(d.DataDir, d.Name+".etcd")
	d.QuotaBytes = cmp.Or(d.QuotaBytes, def.QuotaBytes)
	d.SnapshotCount = cmp.Or(d.SnapshotCount, def.SnapshotCount)
	d.CatchUpEntries = cmp.Or(d.CatchUpEntries, def.CatchUpEntries)
	d.MaxRequestBytes = cmp.Or(d.MaxRequestBytes, def.MaxRequestBytes)
	d.MaxTxnOps = cmp.Or(d.MaxTxnOps, def.MaxTxnOps)
	d.MaxConcurrentStreams = cmp.Or(d.MaxConcurrentStreams, def.MaxConcurrentStreams)
	d.SelfSignedCertYears = cmp.Or(d.SelfSignedCertYears, def.SelfSignedCertYears)
	d.SlowRequest = cmp.Or(d.SlowRequest, def.SlowRequest)
	d.WatchProgressInterval = cmp.Or(d.WatchProgressInterval, def.WatchProgressInterval)
	if d.WatchProgressInterval < minWatchProgressInterval {
		d.WatchProgressInterval = minWatchProgressInterval
		d.warnf("--watch-progress-notify-interval is raised to its minimum, %v", minWatchProgressInterval)
	}
	if d.QuotaBytes < 0 {
		d.QuotaBytes = math.MaxInt64
	}
	if d.compactHashCheck {
		d.CorruptCheckInterval = cmp.Or(d.CorruptCheckInterval, d.compactHashCheckInterval, time.Minute)
	}
	if d.debug {
		d.Log.Level = "debug"
	}
	if len(d.Log.Outputs) == 0 {
		d.Log.Outputs = def.Log.Outputs
	}
}

func (d *draft) fillAddresses() {
	if d.AdvertiseClientURLs == nil {
		d.AdvertiseClientURLs = d.advertise("--advertise-client-urls", d.ListenClientURLs)
	}
	if d.AdvertisePeerURLs == nil {
		d.AdvertisePeerURLs = d.InitialCluster[d.Name]
	}
	if d.AdvertisePeerURLs == nil {
		d.AdvertisePeerURLs = d.advertise("--initial-advertise-peer-urls", d.ListenPeerURLs)
	}
	if d.InitialCluster == nil && d.DiscoverySRV == "" {
		d.InitialCluster = map[string][]string{d.Name: d.AdvertisePeerURLs}
	}
}

func (d *draft) advertise(flag string, listen []url.URL) []string {
	urls, guessed := reachableAt(listen)
	if guessed {
		d.warnf("advertising %s, which other machines cannot reach; set %s", strings.Join(urls, ","), flag)
	}
	return urls
}

func (d *draft) checkCluster() error {
	switch {
	case d.DiscoverySRV != "" && d.InitialCluster != nil:
		return errors.New("--initial-cluster and --discovery-srv both list the members; set only one")
	case d.ElectionTimeout < 5*d.Heartbeat:
		return fmt.Errorf("--election-timeout (%v) must be at least five times --heartbeat-interval (%v)", d.ElectionTimeout, d.Heartbeat)
	}
	return nil
}

func (d *draft) fillCompaction() error {
	if d.compactByRevision {
		revisions, ok := parseInt(d.retention)
		if _, err := parseDuration(d.retention); !ok && err == nil {
			// etcd takes the nanoseconds for revisions, and so never compacts either.
			d.warnf("--auto-compaction-retention is a duration and --auto-compaction-mode is revision, so all history is kept; set the mode to periodic")
			return nil
		}
		if !ok || revisions < 0 {
			return fmt.Errorf("--auto-compaction-retention: cannot use %q: revision mode wants a number of revisions", d.retention)
		}
		d.CompactRevisions = revisions
		return nil
	}
	period, ok := parseCounted(d.retention, time.Hour)
	if !ok {
		return fmt.Errorf("--auto-compaction-retention: cannot use %q: want a number of hours, or a duration as in 30m", d.retention)
	}
	d.CompactPeriod = period
	return nil
}

// checkTLS checks one side, whose flags start with the given prefix. Clear text
// is expected on the metrics URLs, so only the others earn a warning.
func (d *draft) checkTLS(prefix string, t TLS, listen, metrics []url.URL) error {
	switch {
	case !slices.ContainsFunc(slices.Concat(listen, metrics), isSecure):
	case (t.CertFile == "") != (t.KeyFile == ""):
		return fmt.Errorf("--%[1]scert-file and --%[1]skey-file must be set together", prefix)
	case (t.ClientCertFile == "") != (t.ClientKeyFile == ""):
		return fmt.Errorf("--%[1]sclient-cert-file and --%[1]sclient-key-file must be set together", prefix)
	case len(t.AllowedCNs) > 0 && len(t.AllowedHostnames) > 0:
		return fmt.Errorf("set only one of --%[1]scert-allowed-cn and --%[1]scert-allowed-hostname", cmp.Or(prefix, "client-"))
	}
	hasCert := t.CertFile != "" || t.Auto
	for i, u := range slices.Concat(listen, metrics) {
		if isSecure(u) && !hasCert {
			return fmt.Errorf("listening on %s needs --%[2]scert-file and --%[2]skey-file, or --%[2]sauto-tls", &u, prefix)
		}
		if !isSecure(u) && i < len(listen) && (hasCert || t.ClientCertAuth) {
			d.warnf("%s is served without TLS: it encrypts nothing and checks no certificate", &u)
		}
	}
	return nil
}

func (d *draft) checkTLSVersions() error {
	switch {
	case d.TLSMaxVersion != 0 && d.TLSMaxVersion < d.TLSMinVersion:
		return errors.New("--tls-min-version is newer than --tls-max-version")
	case d.TLSMinVersion == tls.VersionTLS13 && len(d.CipherSuites) > 0:
		return errors.New("--cipher-suites cannot be honoured with --tls-min-version=TLS1.3, whose suites are fixed")
	}
	return nil
}

func (d *draft) checkDiagnostics() error {
	if d.Log.Rotate && len(d.Log.Files()) != 1 {
		return errors.New("--enable-log-rotation needs exactly one file in --log-outputs")
	}
	if _, _, err := net.SplitHostPort(d.Tracing.Address); err != nil && d.Tracing.Enabled && !strings.Contains(d.Tracing.Address, ":/") {
		return fmt.Errorf("--distributed-tracing-address: cannot use %q: want HOST:PORT", d.Tracing.Address)
	}
	return nil
}

// Files returns the outputs that are paths.
func (l Log) Files() []string {
	return slices.DeleteFunc(slices.Clone(l.Outputs), func(out string) bool {
		return out == "default" || out == "stderr" || out == "stdout" || out == "systemd/journal"
	})
}

func parseRotation(s string) (Rotation, error) {
	r := Rotation{MaxMegabytes: 100}
	dec := json.NewDecoder(strings.NewReader(s))
	if err := dec.Decode(&r); err != nil {
		return r, err
	}
	if dec.More() || min(r.MaxMegabytes, r.MaxDays, r.MaxBackups) < 0 {
		return r, errors.New("want one JSON object, with no negative numbers")
	}
	return r, nil
}
