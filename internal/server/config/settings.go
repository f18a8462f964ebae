package config

import (
	"crypto/tls"
	"math"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/tlsutil"
)

// A setting is one row of the table.
type setting struct {
	name  string
	value value
	// def is parsed like any other value. If it is empty, help says what happens.
	def  string
	help string
}

// A section groups the settings of one subject.
type section struct {
	title    string
	settings []setting
}

const (
	maxElection = 50 * time.Second
	maxInt32    = math.MaxInt32
	unbounded   = math.MaxInt64
)

// table lists every setting that has an effect, bound to the fields of d.
func (d *draft) table() []section {
	return []section{
		{"Member", d.memberSettings()},
		{"Cluster", d.clusterSettings()},
		{"Joining", d.joinSettings()},
		{"Moves and standbys", d.followSettings()},
		{"Storage", d.storageSettings()},
		{"Requests and connections", d.requestSettings()},
		{"TLS", d.tlsSettings()},
		{"Authentication", d.authSettings()},
		{"Logging", d.logSettings()},
		{"Audit log", d.auditSettings()},
		{"Monitoring and tracing", d.monitoringSettings()},
	}
}

func (d *draft) memberSettings() []setting {
	return []setting{
		{configFile, path(&d.file), "", "YAML file of settings. When it is given, other flags and variables are ignored, except --hold-format."},
		{"name", text(&d.Name), "default", "Name of this member, unique in its cluster."},
		{"data-dir", path(&d.DataDir), "", "Directory of this member's data. Defaults to NAME.etcd in the working directory."},
		{"wal-dir", path(&d.WALDir), "", "Directory of the raft log, to give it a disk of its own. Defaults to a place inside the data directory."},
		{"listen-client-urls", listenURLs(&d.ListenClientURLs), "http://localhost:2379", "Where to serve clients, with gRPC and HTTP on each port."},
		{"listen-client-http-urls", listenURLs(&d.ListenClientHTTPURLs), "", "Where to serve HTTP. When it is set, the client URLs serve only gRPC."},
		{"advertise-client-urls", advertisedURLs(&d.AdvertiseClientURLs), "", "Client URLs to publish in the member list. Defaults to those listened on."},
		{"listen-peer-urls", listenURLs(&d.ListenPeerURLs), "http://localhost:2380", "Where to serve the other members."},
		{"initial-advertise-peer-urls", advertisedURLs(&d.AdvertisePeerURLs), "", "URLs at which the other members reach this one. Defaults to its entry in --initial-cluster, or else to those listened on."},
	}
}

func (d *draft) clusterSettings() []setting {
	return []setting{
		{"initial-cluster", parsed(kindList, &d.InitialCluster, ParseCluster), "", "Every member as NAME=PEER_URL. Read only while the data directory is empty. Defaults to this member alone."},
		{"initial-cluster-state", either(&d.Join, "new", "existing"), "new", "new to found a cluster, or existing to join one that has added this member."},
		{"initial-cluster-token", text(&d.ClusterToken), "etcd-cluster", "Goes into the IDs of a new cluster, to tell it from another on the same URLs."},
		{"discovery-srv", text(&d.DiscoverySRV), "", "Domain whose SRV records list the members, in place of --initial-cluster."},
		{"discovery-srv-name", text(&d.DiscoverySRVName), "", "Suffix of the SRV service name, for several clusters in one domain."},
		{"heartbeat-interval", counted(&d.Heartbeat, time.Millisecond, maxElection), "100", "Milliseconds between the leader's heartbeats."},
		{"election-timeout", counted(&d.ElectionTimeout, time.Millisecond, maxElection), "1000", "Milliseconds of silence from the leader before an election. At least five heartbeats."},
		{"strict-reconfig-check", boolean(&d.StrictReconfigCheck), "true", "Refuse membership changes that would leave no quorum of running members."},
		{"max-learners", number(&d.MaxLearners, 0, maxInt32), "1", "Most learners that the cluster may have at once."},
		{holdFormat, boolean(&d.HoldFormat), "false", "Keep the cluster at its format, so that any member can go back to an older release. Features of a newer format are refused meanwhile."},
		{"force-new-cluster", boolean(&d.ForceNewCluster), "false", "Keep the data and drop every other member. Only for a cluster that has lost its quorum for good: writes that this member had not received are lost."},
	}
}

func (d *draft) storageSettings() []setting {
	return []setting{
		{"quota-backend-bytes", size(&d.QuotaBytes, math.MinInt64, unbounded), "8GiB", "Size of the live keys and their uncompacted history at which NOSPACE is raised. 0 means the default, and a negative number no quota."},
		{"cache-bytes", size(&d.CacheBytes, 1<<20, 1<<40), "", "Memory for all caches together: values, storage blocks, recent events and the tail of the log. Defaults to 256MiB, or to a quarter of the memory limit if that is less."},
		{"auto-compaction-mode", either(&d.compactByRevision, "periodic", "revision"), "periodic", "periodic to keep history for a time, or revision to keep a number of revisions."},
		{"auto-compaction-retention", text(&d.retention), "0", "History to keep: a duration or a number of hours, or in revision mode a count. 0 keeps everything."},
		{"snapshot-count", number(&d.SnapshotCount, 0, unbounded), "10000", "Log entries between truncations of the raft log. 0 means the default."},
		{"snapshot-catchup-entries", number(&d.CatchUpEntries, 0, unbounded), "5000", "Log entries that a truncation keeps, so that a slow member needs no snapshot. 0 means the default."},
		{"corrupt-check-time", duration(&d.CorruptCheckInterval), "0s", "Time between comparisons of the members' hashes. A mismatch raises CORRUPT. 0s means never."},
		{"compact-hash-check-time", duration(&d.compactHashCheckInterval), "1m", "Time between those comparisons when the CompactHashCheck gate is on and --corrupt-check-time is 0s."},
		{"feature-gates", value{kindList, d.setGates}, "", "Switches as NAME=BOOL. InitialCorruptCheck compares hashes with the other members before serving, CompactHashCheck compares them periodically, and SetMemberLocalAddr dials the other members from the advertised peer address."},
	}
}

func (d *draft) requestSettings() []setting {
	return []setting{
		{"max-request-bytes", size(&d.MaxRequestBytes, 0, 1<<30), "1572864", "Size of the largest request. 0 means the default."},
		{"max-txn-ops", number(&d.MaxTxnOps, 0, maxInt32), "128", "Most operations in a transaction. 0 means the default."},
		{"max-concurrent-streams", number(&d.MaxConcurrentStreams, 0, math.MaxUint32), "4294967295", "Most open calls on one connection. 0 means the default."},
		{"watch-progress-notify-interval", duration(&d.WatchProgressInterval), "10m", "Time between progress notifications to an idle watch that asked for them. At least 100ms."},
		{"grpc-keepalive-min-time", duration(&d.KeepAliveMinTime), "5s", "Shortest interval at which a client may ping."},
		{"grpc-keepalive-interval", duration(&d.KeepAliveInterval), "2h", "Time after which the server pings an idle connection."},
		{"grpc-keepalive-timeout", duration(&d.KeepAliveTimeout), "20s", "Time that a ping may go unanswered before the connection is closed."},
		{"socket-reuse-port", boolean(&d.ReusePort), "false", "Set SO_REUSEPORT on listeners."},
		{"enable-grpc-gateway", boolean(&d.EnableGateway), "true", "Serve the API as JSON under /v3/."},
		{"cors", list(&d.CORS), "*", "Origins whose pages may call the HTTP API."},
		{"host-whitelist", list(&d.HostWhitelist), "*", "Host headers accepted over HTTP without TLS, as a guard against DNS rebinding."},
	}
}

func (d *draft) tlsSettings() []setting {
	c := &d.ClientTLS
	p := &d.PeerTLS
	return []setting{
		{"cert-file", path(&c.CertFile), "", "Certificate shown to clients."},
		{"key-file", path(&c.KeyFile), "", "Key of --cert-file."},
		{"client-cert-file", path(&c.ClientCertFile), "", "Certificate shown when this member dials a client URL. Defaults to --cert-file."},
		{"client-key-file", path(&c.ClientKeyFile), "", "Key of --client-cert-file."},
		{"trusted-ca-file", path(&c.TrustedCAFile), "", "Authorities that sign clients' certificates."},
		{"client-cert-auth", boolean(&c.ClientCertAuth), "false", "Demand a trusted certificate of each client. Its common name is the user's name."},
		{"client-crl-file", path(&c.CRLFile), "", "Revoked certificates of clients."},
		{"client-cert-allowed-cn", list(&c.AllowedCNs), "", "Common names accepted in clients' certificates."},
		{"client-cert-allowed-hostname", list(&c.AllowedHostnames), "", "Host names or addresses, one of which a client's certificate must cover."},
		{"auto-tls", boolean(&c.Auto), "false", "Make a self-signed certificate when --cert-file is not set. It encrypts, but proves no identity."},
		{"peer-cert-file", path(&p.CertFile), "", "Certificate shown to other members."},
		{"peer-key-file", path(&p.KeyFile), "", "Key of --peer-cert-file."},
		{"peer-client-cert-file", path(&p.ClientCertFile), "", "Certificate shown when this member dials another. Defaults to --peer-cert-file."},
		{"peer-client-key-file", path(&p.ClientKeyFile), "", "Key of --peer-client-cert-file."},
		{"peer-trusted-ca-file", path(&p.TrustedCAFile), "", "Authorities that sign members' certificates."},
		{"peer-client-cert-auth", boolean(&p.ClientCertAuth), "false", "Demand a trusted certificate of each member that connects."},
		{"peer-crl-file", path(&p.CRLFile), "", "Revoked certificates of members."},
		{"peer-cert-allowed-cn", list(&p.AllowedCNs), "", "Common names accepted in members' certificates."},
		{"peer-cert-allowed-hostname", list(&p.AllowedHostnames), "", "Host names or addresses, one of which a member's certificate must cover."},
		{"peer-skip-client-san-verification", boolean(&p.SkipClientSANVerification), "false", "Accept a member whose certificate does not cover the address that it connects from."},
		{"peer-auto-tls", boolean(&p.Auto), "false", "Make a self-signed certificate when --peer-cert-file is not set. It encrypts, but proves no identity."},
		{"self-signed-cert-validity", number(&d.SelfSignedCertYears, 0, 1000), "1", "Years for which a self-signed certificate is valid. 0 means the default."},
		{"cipher-suites", parsed(kindList, &d.CipherSuites, parseCipherSuites), "", "Cipher suites for TLS 1.2, by their IANA names. Defaults to Go's choice."},
		{"tls-min-version", tlsVersion(&d.TLSMinVersion), "TLS1.2", "Oldest version accepted: TLS1.2 or TLS1.3."},
		{"tls-max-version", tlsVersion(&d.TLSMaxVersion), "", "Newest version accepted: TLS1.2 or TLS1.3. Defaults to the newest."},
	}
}

func parseCipherSuites(s string) ([]uint16, error) { return tlsutil.GetCipherSuites(split(s)) }

func tlsVersion(p *uint16) value {
	return parsed(kindText, p, func(s string) (uint16, error) {
		var newer bool
		if err := either(&newer, "TLS1.2", "TLS1.3").set(s); err != nil || !newer {
			return tls.VersionTLS12, err
		}
		return tls.VersionTLS13, nil
	})
}

func (d *draft) authSettings() []setting {
	return []setting{
		{"auth-token", text(&d.AuthToken), "simple", "Kind of token: simple, or jwt,pub-key=PATH,priv-key=PATH,sign-method=ALGORITHM,ttl=DURATION."},
		{"auth-token-ttl", counted(&d.AuthTokenTTL, time.Second, 100*365*24*time.Hour), "300", "Seconds for which a simple token is valid."},
		{"auth-root-password-file", path(&d.RootPasswordFile), "", "If auth is off at the start, give root the password in this file and turn auth on, before serving."},
		{"bcrypt-cost", number(&d.BcryptCost, 4, 31), "10", "Cost of new password hashes. Each step doubles the time of a login."},
	}
}

func (d *draft) logSettings() []setting {
	l := &d.Log
	return []setting{
		{"log-level", oneOf(&l.Level, "debug", "info", "warn", "error", "panic", "fatal"), "info", "Least severe level logged: debug, info, warn, error, panic or fatal."},
		{"log-format", oneOf(&l.Format, "json", "console"), "json", "json for an object a line, or console for key=value pairs."},
		{"log-outputs", list(&l.Outputs), "default", "Where logs go: stderr, stdout, systemd/journal or the paths of files. default is stderr."},
		{"logger", oneOf(new(string), "zap", "capnslog"), "zap", "zap or capnslog. Both give the same structured log."},
		{"enable-log-rotation", boolean(&l.Rotate), "false", "Rotate the one file in --log-outputs."},
		{"log-rotation-config-json", parsed(kindText, &l.Rotation, parseRotation), `{"maxsize":100}`, "Rotation as JSON: maxsize in megabytes, maxage in days, maxbackups, localtime and compress."},
		{"warning-unary-request-duration", duration(&d.SlowRequest), "300ms", "Log requests that take longer than this. 0s means the default."},
	}
}

func (d *draft) monitoringSettings() []setting {
	t := &d.Tracing
	return []setting{
		{"listen-metrics-urls", listenURLs(&d.ListenMetricsURLs), "", "Further URLs that serve metrics and health checks, and no keys."},
		{"enable-pprof", boolean(&d.EnablePprof), "false", "Serve Go's profiles under /debug/pprof/ on the client URLs."},
		{"enable-distributed-tracing", boolean(&t.Enabled), "false", "Send OpenTelemetry traces."},
		{"distributed-tracing-address", text(&t.Address), "localhost:4317", "HOST:PORT of a collector that takes OTLP over gRPC."},
		{"distributed-tracing-service-name", text(&t.ServiceName), "etcd", "Service name on spans, the same on every member."},
		{"distributed-tracing-instance-id", text(&t.InstanceID), "", "Instance ID on spans, different on every member."},
		{"distributed-tracing-sampling-rate", number(&t.SamplesPerMillion, 0, 1e6), "0", "Requests traced per million, besides those that their caller traces."},
	}
}
