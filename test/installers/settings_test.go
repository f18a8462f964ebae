package installers

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// An installer is the settings that one gives to etcd, with $NAMES for what
// differs between members. Each is a file, or flags, or variables.
type installer struct {
	file, flags, variables string
	// founding and joining are added for the first start of a member.
	founding, joining string
	// besideData names files that the installer has put in the data directory.
	besideData []string
}

const tlsKeys = `
client-transport-security: {cert-file: $CERT, key-file: $KEY, trusted-ca-file: $CA, client-cert-auth: true, auto-tls: false}
peer-transport-security: {cert-file: $CERT, key-file: $KEY, trusted-ca-file: $CA, client-cert-auth: true, auto-tls: false}
`

var installers = map[string]installer{
	"RKE2": {
		file: tlsKeys + `
name: $NAME
data-dir: $DIR
advertise-client-urls: $CLIENT
listen-client-urls: $CLIENT
listen-client-http-urls: $HTTP
listen-metrics-urls: $METRICS
listen-peer-urls: $PEER
election-timeout: 5000
heartbeat-interval: 500
snapshot-count: 10000
experimental-initial-corrupt-check: true
experimental-watch-progress-notify-interval: 5000000000
logger: zap
log-outputs:
- stderr
socket-options: {reuse-address: true, reuse-port: true}
`,
		founding:   "initial-advertise-peer-urls: $PEER\ninitial-cluster: $CLUSTER\ninitial-cluster-state: new\n",
		joining:    "initial-cluster: $CLUSTER\ninitial-cluster-state: existing\n",
		besideData: []string{"config", "name"},
	},
	"Gardener": {
		file: tlsKeys + `
name: $NAME
member-name-prefix: shoot
data-dir: $DIR
advertise-client-urls: $CLIENT
listen-client-urls: $CLIENT
listen-peer-urls: $PEER
initial-advertise-peer-urls: $PEER
initial-cluster: $CLUSTER
initial-cluster-token: etcd-cluster
auto-compaction-mode: periodic
auto-compaction-retention: 30m
enable-grpc-gateway: false
metrics: basic
next-cluster-version-compatible: true
quota-backend-bytes: 8.589934592e+09
snapshot-count: 10000
`,
		founding: "initial-cluster-state: new\n",
		joining:  "initial-cluster-state: existing\n",
	},
	"Talos": {
		flags: `--name=$NAME --data-dir=$DIR --advertise-client-urls=$CLIENT --listen-client-urls=$CLIENT --listen-peer-urls=$PEER
			--auto-tls=false --client-cert-auth=true --cert-file=$CERT --key-file=$KEY --trusted-ca-file=$CA
			--peer-auto-tls=false --peer-client-cert-auth=true --peer-cert-file=$CERT --peer-key-file=$KEY --peer-trusted-ca-file=$CA
			--experimental-initial-corrupt-check=true --experimental-compact-hash-check-enabled=true
			--experimental-watch-progress-notify-interval=5s `,
		variables: `ETCD_UNSUPPORTED_ARCH=arm64
			ETCD_CIPHER_SUITES=TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305`,
		founding: "--initial-advertise-peer-urls=$PEER --initial-cluster=$CLUSTER --initial-cluster-state=new",
		joining:  "--initial-advertise-peer-urls=$PEER --initial-cluster=$CLUSTER --initial-cluster-state=existing",
	},
	"Kubespray": {
		variables: `ETCD_NAME=$NAME ETCD_DATA_DIR=$DIR ETCD_ADVERTISE_CLIENT_URLS=$CLIENT ETCD_LISTEN_CLIENT_URLS=$CLIENT
			ETCD_LISTEN_PEER_URLS=$PEER ETCD_INITIAL_ADVERTISE_PEER_URLS=$PEER ETCD_INITIAL_CLUSTER=$CLUSTER ETCD_INITIAL_CLUSTER_TOKEN=k8s_etcd
			ETCD_LISTEN_METRICS_URLS=$METRICS ETCD_METRICS=basic ETCD_ELECTION_TIMEOUT=5000 ETCD_HEARTBEAT_INTERVAL=250
			ETCD_PROXY=off ETCD_ENABLE_V2=true ETCD_AUTO_COMPACTION_RETENTION=8 ETCD_SNAPSHOT_COUNT=1 ETCD_MAX_WALS=1 ETCD_MAX_SNAPSHOTS=1
			ETCD_CERT_FILE=$CERT ETCD_KEY_FILE=$KEY ETCD_TRUSTED_CA_FILE=$CA ETCD_CLIENT_CERT_AUTH=true
			ETCD_PEER_CERT_FILE=$CERT ETCD_PEER_KEY_FILE=$KEY ETCD_PEER_TRUSTED_CA_FILE=$CA ETCD_PEER_CLIENT_CERT_AUTH=True
			ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK=True ETCDCTL_ENDPOINTS=$CLIENT ETCDCTL_CACERT=$CA `,
		founding: "ETCD_INITIAL_CLUSTER_STATE=new",
		joining:  "ETCD_INITIAL_CLUSTER_STATE=existing",
	},
}

// start runs a member with the installer's settings and some more of the same kind.
func (in installer) start(t *testing.T, c *testbed.Cluster, m *testbed.Member, more string) {
	t.Helper()
	values := map[string]string{
		"NAME": m.Name, "DIR": m.DataDir, "CLIENT": m.ClientURL, "PEER": m.PeerURL, "CLUSTER": c.InitialCluster(),
		"CERT": m.Cert.CertFile, "KEY": m.Cert.KeyFile, "CA": c.CA.File,
		"HTTP": "https://" + testbed.Addr(t), "METRICS": testbed.URL(t),
	}
	fill := func(text string) string { return os.Expand(text, func(name string) string { return values[name] }) }
	check(t, os.MkdirAll(m.DataDir, 0o700))
	for _, name := range in.besideData {
		check(t, os.WriteFile(filepath.Join(m.DataDir, name), []byte(m.Name), 0o600))
	}
	switch {
	case in.file != "":
		launch(t, m, []string{"--config-file=" + testbed.WriteFile(t, "config", []byte(fill(in.file+more)))}, nil)
	case in.flags != "":
		launch(t, m, strings.Fields(fill(in.flags+more)), strings.Fields(in.variables))
	default:
		launch(t, m, nil, strings.Fields(fill(in.variables+more)))
	}
	m.WaitReady()

	if strings.Contains(in.file+in.variables, "$METRICS") {
		response, err := c.HTTP().Get(values["METRICS"] + "/health?serializable=true")
		check(t, err)
		check(t, response.Body.Close())
		if response.StatusCode != http.StatusOK {
			t.Errorf("the probe got %s", response.Status)
		}
	}
}

func TestEachInstallersSettingsFoundJoinAndRestart(t *testing.T) {
	t.Parallel()
	for name, in := range installers {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := testbed.New(t, testbed.Options{TLS: true})
			first := c.Members[0]
			in.start(t, c, first, in.founding)
			put(t, first, "k", "v")

			second := c.NewMember()
			ctx, client := testbed.Context(t), first.Client()
			added, err := client.MemberAddAsLearner(ctx, []string{second.PeerURL})
			check(t, err)
			in.start(t, c, second, in.joining)
			testbed.Eventually(t, "the promotion", func() error {
				_, err := client.MemberPromote(ctx, added.Member.ID)
				return err
			})

			// Talos and RKE2 may leave out all that says who the members are.
			second.Stop()
			in.start(t, c, second, "")
			wantValue(t, second, "k", "v")
			// k3s and RKE2 do this at every start, and wait for a status with no errors.
			_, err = client.Defragment(ctx, second.ClientURL)
			check(t, err)
			if errs := second.Status().Errors; len(errs) > 0 {
				t.Errorf("the status has errors: %q", errs)
			}
		})
	}
}
