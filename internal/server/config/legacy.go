package config

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// This file holds what etcd accepts and Tenure has no setting for, so that
// existing manifests either work or fail with a reason.

// An ignoredGroup lists settings that mean nothing here, for one reason.
// Switches are the ones that may appear without a value.
type ignoredGroup struct {
	reason           string
	valued, switches []string
}

var ignoredSettings = []ignoredGroup{
	{"Tenure does not store its data in bbolt",
		[]string{"backend-batch-interval", "backend-batch-limit", "backend-bbolt-freelist-type", "bootstrap-defrag-threshold-megabytes"},
		[]string{"memory-mlock"}},
	{"compaction and the removal of old files need no tuning",
		[]string{"compaction-batch-limit", "compaction-sleep-interval", "max-snapshots", "max-wals"}, nil},
	{"every write is synced before it is acknowledged",
		nil, []string{"unsafe-no-fsync"}},
	{"SO_REUSEADDR is always set, and every metric is always exported",
		[]string{"metrics"}, []string{"socket-reuse-address"}},
	{"members time their own links and first election",
		[]string{"raft-read-timeout", "raft-write-timeout", "wait-cluster-ready-timeout"},
		[]string{"initial-election-tick-advance"}},
	{"every election begins with a pre-vote",
		nil, []string{"pre-vote"}},
	{"there is no v2 API, proxy or downgrade",
		[]string{
			"v2-deprecation", "enable-v2v3", "downgrade-check-time", "proxy-failure-wait", "proxy-refresh-interval",
			"proxy-dial-timeout", "proxy-write-timeout", "proxy-read-timeout",
		},
		[]string{"enable-v2", "next-cluster-version-compatible"}},
	{"there is no discovery service to tune",
		[]string{
			"discovery-fallback", "discovery-proxy", "discovery-dial-timeout", "discovery-request-timeout",
			"discovery-keepalive-time", "discovery-keepalive-timeout", "discovery-cert", "discovery-key",
			"discovery-cacert", "discovery-user", "discovery-password",
		},
		[]string{"discovery-insecure-transport", "discovery-insecure-skip-tls-verify"}},
	{"--log-level and --warning-unary-request-duration decide what is logged",
		[]string{"log-package-levels", "warning-apply-duration"}, nil},
	{"etcd ignores them too",
		[]string{
			"cluster-active-size", "cluster-remove-delay", "cluster-sync-interval", "config", "force", "max-result-buffer",
			"max-retry-attempts", "peer-heartbeat-interval", "peer-election-timeout", "retry-interval", "snapshot", "v", "vv",
			"test.coverprofile", "test.outputdir",
		}, nil},
}

const (
	noDiscovery = "Tenure has no discovery service; use --initial-cluster or --discovery-srv"
	noProxy     = "a member cannot run as a proxy; point clients at the members"
)

// discoverySettings turn on etcd's discovery service. They stay in a unit file
// long after the first start, so they stop only a member that has no data.
var discoverySettings = []string{"discovery", "discovery-endpoints", "discovery-token"}

func refuseProxy(mode string) error {
	if mode != "off" {
		return errors.New(noProxy)
	}
	return nil
}

// A substitute stands in for values that etcd takes and Tenure's setting does not.
type substitute struct {
	instead *regexp.Regexp
	use     string
}

var anyCount = regexp.MustCompile(`^[0-9]+$`)

var substitutes = map[string]substitute{
	"auth-token-ttl":            {anyCount, "300"},
	"bcrypt-cost":               {anyCount, "10"},
	"log-level":                 {regexp.MustCompile(`(?i)^dpanic$`), "panic"},
	"max-request-bytes":         {anyCount, "1GiB"},
	"max-txn-ops":               {anyCount, fmt.Sprint(maxInt32)},
	"self-signed-cert-validity": {anyCount, "1000"},
	"snapshot-catchup-entries":  {anyCount, fmt.Sprint(int64(unbounded))},
	"snapshot-count":            {anyCount, fmt.Sprint(int64(unbounded))},
}

var tokenOptions = []string{"priv-key", "pub-key", "sign-method", "ttl"}

// dropUnknownTokenOptions passes over the options of --auth-token that etcd ignores.
// A token is never weaker for it: one that lacks a key or a method is refused.
func (d *draft) dropUnknownTokenOptions() {
	parts := strings.Split(d.AuthToken, ",")
	kept := slices.DeleteFunc(parts[1:], func(option string) bool {
		name, _, isOption := strings.Cut(option, "=")
		unknown := isOption && !slices.Contains(tokenOptions, name)
		if unknown {
			d.warnf("--auth-token: ignoring unknown option %q%s", name, suggest(name, tokenOptions))
		}
		return unknown
	})
	d.AuthToken = strings.Join(slices.Concat(parts[:1], kept), ",")
}

// formerNames maps old spellings to settings. Besides these, any setting may
// carry the prefix "experimental-", as many did before etcd 3.6.
var formerNames = map[string]string{
	"log-output":                "log-outputs",
	"ca-file":                   "trusted-ca-file",
	"peer-ca-file":              "peer-trusted-ca-file",
	"snapshot-catch-up-entries": "snapshot-catchup-entries",
}

// gateSwitches maps the flags of etcd 3.4 to 3.6, less "experimental-", to the
// feature gates that replaced them.
var gateSwitches = map[string]string{
	"initial-corrupt-check":             "InitialCorruptCheck",
	"compact-hash-check-enabled":        "CompactHashCheck",
	"enable-lease-checkpoint":           "LeaseCheckpoint",
	"enable-lease-checkpoint-persist":   "LeaseCheckpointPersist",
	"stop-grpc-service-on-defrag":       "StopGRPCServiceOnDefrag",
	"txn-mode-write-with-shared-buffer": "TxnModeWriteWithSharedBuffer",
	"set-member-localaddr":              "SetMemberLocalAddr",
}

var ignoredGates = []string{
	"AllAlpha", "AllBeta", "FastLeaseKeepAlive", "LeaseCheckpoint", "LeaseCheckpointPersist",
	"PriorityRequest", "StopGRPCServiceOnDefrag", "TxnModeWriteWithSharedBuffer",
}

func (d *draft) setGates(s string) error {
	for _, item := range split(s) {
		name, state, ok := strings.Cut(item, "=")
		if !ok {
			return fmt.Errorf("%q is not of the form NAME=BOOL", item)
		}
		if err := d.setGate(strings.TrimSpace(name), strings.TrimSpace(state)); err != nil {
			return err
		}
	}
	return nil
}

func (d *draft) setGate(name, state string) error {
	on, err := parseBool(state)
	switch {
	case err != nil:
		return fmt.Errorf("%q: %w", name, err)
	case name == "InitialCorruptCheck":
		d.InitialCorruptCheck = on
	case name == "CompactHashCheck":
		d.compactHashCheck = on
	case name == "SetMemberLocalAddr":
		d.DialFromPeerURL = on
	case slices.Contains(ignoredGates, name):
		d.ignored = append(d.ignored, name)
	default:
		known := slices.AppendSeq(slices.Clone(ignoredGates), maps.Values(gateSwitches))
		return fmt.Errorf("unknown feature gate %q%s", name, suggest(name, known))
	}
	return nil
}

// addLegacy binds the settings of this file.
func (d *draft) addLegacy(values map[string]value) {
	for _, group := range ignoredSettings {
		for _, name := range slices.Concat(group.valued, group.switches) {
			k := kindText
			if slices.Contains(group.switches, name) {
				k = kindBool
			}
			values[name] = value{k, func(string) error {
				d.ignored = append(d.ignored, name)
				return nil
			}}
		}
	}
	for _, name := range discoverySettings {
		values[name] = value{kindList, func(string) error {
			d.discoveryService = max(d.discoveryService, name)
			d.ignored = append(d.ignored, name)
			return nil
		}}
	}
	values["proxy"] = value{kindText, refuseProxy}
	for name, gate := range gateSwitches {
		values[name] = value{kindBool, func(s string) error { return d.setGate(gate, s) }}
	}
	values["debug"] = boolean(&d.debug)
}
