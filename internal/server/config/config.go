// Package config owns the server's settings. One table, in settings.go, yields
// the flags, the ETCD_* variables, the keys of the YAML file, the help text and
// the reference page, so the five cannot drift apart.
//
// A Config that Load returns is complete and consistent: defaults are filled
// in and contradictions have been refused. Other packages need not check it
// again, except for what only opening a file or a socket can tell.
package config

import (
	"net/url"
	"time"
)

// Config is everything that a member is told at start.
type Config struct {
	// Name identifies this member in InitialCluster.
	Name string
	// DataDir is never empty. WALDir is empty when the log lives in DataDir.
	DataDir, WALDir string

	// Listen URLs have the scheme http, https, unix or unixs. For the last two
	// the socket's path is Host + Path. If ListenClientHTTPURLs is not empty,
	// ListenClientURLs serve only gRPC.
	ListenPeerURLs, ListenClientURLs, ListenClientHTTPURLs, ListenMetricsURLs []url.URL
	// AdvertisePeerURLs and AdvertiseClientURLs are sorted. Only the latter can be
	// empty, for an embedded member that serves no other program.
	AdvertisePeerURLs, AdvertiseClientURLs []string

	// InitialCluster maps member names to their sorted peer URLs. It matters
	// only to a member with no data. Read it through Config.Peers, which also
	// covers DNS discovery and checks that this member is listed.
	InitialCluster map[string][]string
	// ClusterToken goes into the IDs of a new cluster and its members.
	ClusterToken string
	// Join is set by --initial-cluster-state=existing.
	Join bool
	// Joining, if it has URLs, stands in for InitialCluster and Join.
	Joining Joining
	// Following says what this cluster copies, and how it reaches another.
	Following Following
	// StatefulSet is the one of which this member is a pod, or empty.
	StatefulSet string
	// DiscoverySRV is the domain whose SRV records list the members, and
	// DiscoverySRVName an optional suffix of the service name.
	DiscoverySRV, DiscoverySRVName string
	// discoveryService names a setting that asks for etcd's discovery service.
	discoveryService string
	// DialFromPeerURL makes connections to other members start from the address
	// in AdvertisePeerURLs, whichever the routing table would pick.
	DialFromPeerURL bool
	// ForceNewCluster drops every other member and keeps the data.
	ForceNewCluster bool
	// HoldFormat keeps the cluster's format from being raised.
	HoldFormat bool
	// StrictReconfigCheck refuses membership changes that would lose quorum.
	StrictReconfigCheck bool
	// MaxLearners bounds the learners that the cluster may have at once.
	MaxLearners int

	// Heartbeat is at most a fifth of ElectionTimeout.
	Heartbeat, ElectionTimeout time.Duration
	// SnapshotCount is the number of entries between truncations of the log,
	// and CatchUpEntries the number that a truncation keeps.
	SnapshotCount, CatchUpEntries uint64

	// QuotaBytes is positive; math.MaxInt64 stands for no quota.
	QuotaBytes int64
	// CacheBytes sizes all caches together. Zero leaves that to the server, which
	// knows the memory limit.
	CacheBytes int64
	// CompactPeriod and CompactRevisions say how much history automatic
	// compaction keeps. At most one is set; both zero turns it off.
	CompactPeriod    time.Duration
	CompactRevisions int64
	// InitialCorruptCheck compares hashes with the peers before serving.
	InitialCorruptCheck bool
	// CorruptCheckInterval is the time between later comparisons; zero is never.
	CorruptCheckInterval time.Duration

	// MaxRequestBytes and MaxTxnOps bound one request.
	MaxRequestBytes, MaxTxnOps int
	// MaxConcurrentStreams bounds the open calls of one connection.
	MaxConcurrentStreams uint32
	// WatchProgressInterval is the time between progress notifications.
	WatchProgressInterval time.Duration
	// KeepAliveMinTime is the shortest interval at which a client may ping.
	// The server pings every KeepAliveInterval and waits KeepAliveTimeout for
	// the answer. Zero turns each of them off.
	KeepAliveMinTime, KeepAliveInterval, KeepAliveTimeout time.Duration
	// ReusePort sets SO_REUSEPORT on every listener.
	ReusePort bool
	// EnableGateway serves the API as JSON over HTTP.
	EnableGateway bool
	// CORS lists the allowed origins, and HostWhitelist the Host headers allowed
	// in clear text. An empty list, or one that holds "*", allows all.
	CORS, HostWhitelist []string

	// ClientTLS and PeerTLS secure the https and unixs URLs of each kind.
	ClientTLS, PeerTLS TLS
	// CipherSuites is empty for Go's own choice.
	CipherSuites []uint16
	// TLSMinVersion and TLSMaxVersion are crypto/tls constants. A zero maximum
	// means the newest version.
	TLSMinVersion, TLSMaxVersion uint16
	// SelfSignedCertYears is the life of the certificates that TLS.Auto makes.
	SelfSignedCertYears int

	// AuthToken is "simple" or "jwt", then any options after commas.
	AuthToken string
	// AuthTokenTTL is how long an unused simple token lasts.
	AuthTokenTTL time.Duration
	// BcryptCost is the cost of new password hashes.
	BcryptCost int
	// RootPasswordFile, if set, turns auth on before the member serves.
	RootPasswordFile string

	// EnablePprof serves /debug/pprof on the client URLs.
	EnablePprof bool
	// SlowRequest is the duration above which a unary call is logged.
	SlowRequest time.Duration
	// Audit says what goes into the audit log.
	Audit Audit
	// Log and Tracing say where diagnostics go.
	Log     Log
	Tracing Tracing

	// Warnings name settings that were accepted but will not do what their
	// author may expect. The caller logs them once it has a logger.
	Warnings []string
}

// TLS holds the certificate settings of the client side or of the peer side.
type TLS struct {
	// CertFile and KeyFile are both set or both empty, if any URL needs them.
	CertFile, KeyFile string
	// ClientCertFile and ClientKeyFile replace them when this member dials.
	ClientCertFile, ClientKeyFile string
	// TrustedCAFile holds the authorities that sign the other side's
	// certificates, and CRLFile the certificates that they have revoked.
	TrustedCAFile, CRLFile string
	// ClientCertAuth demands a certificate signed by a trusted authority.
	ClientCertAuth bool
	// Auto makes a self-signed certificate when CertFile is empty.
	Auto bool
	// AllowedCNs and AllowedHostnames narrow the accepted certificates. At most
	// one of them is set.
	AllowedCNs, AllowedHostnames []string
	// SkipClientSANVerification accepts a peer whose certificate does not name
	// the address that it connects from.
	SkipClientSANVerification bool
}

// Log holds the logging settings.
type Log struct {
	// Level is debug, info, warn, error, panic or fatal.
	Level string
	// Format is json or console.
	Format string
	// Outputs are file paths, or default, stderr, stdout or systemd/journal.
	Outputs []string
	// Rotate turns on Rotation for the one file among Outputs.
	Rotate   bool
	Rotation Rotation
}

// Rotation says when a log file is set aside and how long old ones are kept.
// Zero keeps them without limit.
type Rotation struct {
	MaxMegabytes int  `json:"maxsize"`
	MaxDays      int  `json:"maxage"`
	MaxBackups   int  `json:"maxbackups"`
	LocalTime    bool `json:"localtime"`
	Compress     bool `json:"compress"`
}

// Tracing holds the OpenTelemetry settings.
type Tracing struct {
	Enabled bool
	// Address is the host and port of an OTLP collector that speaks gRPC.
	Address string
	// ServiceName and InstanceID label every span.
	ServiceName, InstanceID string
	// SamplesPerMillion applies to calls whose client made no sampling choice.
	SamplesPerMillion int
}
