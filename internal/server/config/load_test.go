package config

import (
	"crypto/tls"
	"errors"
	"math"
	"reflect"
	"strings"
	"testing"
	"time"
)

func mustLoad(t testing.TB, args string, environ ...string) *Config {
	t.Helper()
	cfg, err := Load(strings.Fields(args), environ)
	if err != nil {
		t.Fatalf("Load(%q, %q): %v", args, environ, err)
	}
	return cfg
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got error %v, want one with %q", err, want)
	}
}

func wantEqual(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestNoSettingsGiveOneLocalMember(t *testing.T) {
	c := mustLoad(t, "")
	wantEqual(t, []any{c.Name, c.DataDir, c.ListenClientURLs[0].Host, c.AdvertiseClientURLs, c.InitialCluster},
		[]any{"default", "default.etcd", "localhost:2379", []string{"http://localhost:2379"}, map[string][]string{"default": {"http://localhost:2380"}}})
	wantEqual(t, []int64{c.QuotaBytes, c.CacheBytes}, []int64{8 << 30, 0})
	wantEqual(t, []time.Duration{c.Heartbeat, c.ElectionTimeout}, []time.Duration{100 * time.Millisecond, time.Second})
	wantEqual(t, c.Warnings, []string(nil))
}

func TestEveryDefaultParsesAndNoNameIsTakenTwice(t *testing.T) {
	d, values := new(draft), map[string]value{}
	d.addLegacy(values)
	for _, sec := range d.table() {
		for _, s := range sec.settings {
			if _, taken := values[s.name]; taken {
				t.Errorf("%s is defined twice", s.name)
			}
			values[s.name] = s.value
			if err := s.value.set(s.def); err != nil && s.def != "" {
				t.Errorf("default of %s: %v", s.name, err)
			}
		}
	}
	for title, group := range fileGroups {
		for key, name := range group {
			if _, ok := values[name]; !ok && name != "" {
				t.Errorf("%s.%s maps to %q, which is no setting", title, key, name)
			}
		}
	}
}

func TestFlagsMeanWhatTheyDoInEtcd(t *testing.T) {
	for _, tc := range []struct {
		args string
		get  func(*Config) any
		want any
	}{
		{"-name a", func(c *Config) any { return c.DataDir }, "a.etcd"},
		{"--name=a --name=b", func(c *Config) any { return c.Name }, "b"},
		{"--name= --wal-dir= --", func(c *Config) any { return c.Name }, "default"},
		{"--quota-backend-bytes 0", func(c *Config) any { return c.QuotaBytes }, int64(8 << 30)},
		{"--quota-backend-bytes -1", func(c *Config) any { return c.QuotaBytes }, int64(math.MaxInt64)},
		{"--quota-backend-bytes=8.589934592e+09", func(c *Config) any { return c.QuotaBytes }, int64(8 << 30)},
		{"--cache-bytes=2GB", func(c *Config) any { return c.CacheBytes }, int64(2e9)},
		{"--election-timeout=2s", func(c *Config) any { return c.ElectionTimeout }, 2 * time.Second},
		{"--auth-token-ttl=7", func(c *Config) any { return c.AuthTokenTTL }, 7 * time.Second},
		{"--auto-compaction-retention=2", func(c *Config) any { return c.CompactPeriod }, 2 * time.Hour},
		{"--auto-compaction-retention=5m", func(c *Config) any { return c.CompactPeriod }, 5 * time.Minute},
		{"--auto-compaction-retention=9 --auto-compaction-mode=revision", func(c *Config) any { return []any{c.CompactRevisions, c.CompactPeriod} }, []any{int64(9), time.Duration(0)}},
		{"--initial-cluster-state existing", func(c *Config) any { return c.Join }, true},
		{"--feature-gates=InitialCorruptCheck=true", func(c *Config) any { return c.InitialCorruptCheck }, true},
		{"--experimental-initial-corrupt-check", func(c *Config) any { return c.InitialCorruptCheck }, true},
		{"--experimental-corrupt-check-time=3h", func(c *Config) any { return c.CorruptCheckInterval }, 3 * time.Hour},
		{"--experimental-compact-hash-check-enabled", func(c *Config) any { return c.CorruptCheckInterval }, time.Minute},
		{"--watch-progress-notify-interval=1ms", func(c *Config) any { return c.WatchProgressInterval }, 100 * time.Millisecond},
		{"--debug --logger=capnslog", func(c *Config) any { return c.Log.Level }, "debug"},
		{"--tls-min-version=TLS1.3", func(c *Config) any { return c.TLSMinVersion }, uint16(tls.VersionTLS13)},
		{"--cipher-suites=TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", func(c *Config) any { return c.CipherSuites }, []uint16{tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256}},
		{"--listen-client-urls=unix:///run/a.sock,unix://b:1,unix:c", func(c *Config) any {
			var paths []string
			for _, u := range c.ListenClientURLs {
				paths = append(paths, u.Host+u.Path)
			}
			return paths
		}, []string{"/run/a.sock", "b:1", "c"}},
		{"--listen-client-urls=http://0.0.0.0:1/,http://[::1]:2", func(c *Config) any { return c.AdvertiseClientURLs }, []string{"http://[::1]:2", "http://localhost:1"}},
		{"--name=a --initial-cluster=a=http://y:1,b=http://z:1,a=http://x:1", func(c *Config) any { return c.AdvertisePeerURLs }, []string{"http://x:1", "http://y:1"}},
	} {
		t.Run(tc.args, func(t *testing.T) { wantEqual(t, tc.get(mustLoad(t, tc.args)), tc.want) })
	}
}

func TestBadFlagsAreRefusedWithTheCause(t *testing.T) {
	for args, want := range map[string]string{
		"--data-dri=x":                                           "did you mean --data-dir?",
		"--listen_client_urls=x":                                 "did you mean --listen-client-urls?",
		"--name":                                                 "--name needs a value",
		"--name --data-dir=x":                                    "--name needs a value",
		"--auto-tls true":                                        "--FLAG=true",
		"--client-cert-auth=":                                    "want true or false",
		"--snapshot-count=-1":                                    "of at least 0",
		"--cache-bytes=9999999999TiB":                            "want a number of bytes",
		"--cache-bytes=1.5":                                      "want a number of bytes",
		"--grpc-keepalive-timeout=20":                            "with its unit",
		"--heartbeat-interval=0":                                 "from 1 to 50000",
		"--heartbeat-interval=201":                               "at least five times",
		"--auto-compaction-retention=-1":                         "want a number of hours",
		"--auto-compaction-retention=9999999999":                 "want a number of hours",
		"--listen-client-urls=127.0.0.1:1":                       "not a URL",
		"--listen-client-urls=localhost:1":                       "must start with http://",
		"--listen-client-urls=http://localhost":                  "needs a host and a port",
		"--listen-client-urls=http://example.test:1":             "needs an IP address",
		"--advertise-client-urls=http://a:1/v3":                  "must not have a path",
		"--listen-peer-urls=https://127.0.0.1:1":                 "needs --peer-cert-file and --peer-key-file, or --peer-auto-tls",
		"--listen-metrics-urls=https://127.0.0.1:1":              "needs --cert-file",
		"--cert-file=c --listen-client-urls=https://127.0.0.1:1": "--cert-file and --key-file must be set together",
		"--cipher-suites=ROT13":                                  "ROT13",
		"--initial-cluster=http://a:1":                           "NAME=URL",
		"--initial-cluster=a=http://a:1,b=http://a:1":            "the same URL",
		"--enable-log-rotation":                                  "exactly one file",
		"--feature-gates=InitialCoruptCheck=true":                "did you mean InitialCorruptCheck?",
		"--proxy=on":                                             "cannot run as a proxy",

		"--initial-cluster=a=http://a:1 --discovery-srv=b":                                           "set only one",
		"--tls-min-version=TLS1.3 --tls-max-version=TLS1.2":                                          "newer than",
		"--peer-cert-allowed-cn=a --peer-cert-allowed-hostname=b --listen-peer-urls=https://[::1]:1": "set only one",
	} {
		t.Run(args, func(t *testing.T) {
			_, err := Load(strings.Fields(args), nil)
			wantError(t, err, want)
		})
	}
}

func TestPasswordGivenAsASeparateArgumentIsNotEchoed(t *testing.T) {
	_, err := Load([]string{"--follow-user", "root", "hunter2"}, nil)
	wantError(t, err, "after --follow-user")
	if strings.Contains(err.Error(), "hunter2") {
		t.Errorf("the error shows the password: %v", err)
	}
}

func TestHelpAndVersionAreRequestsNotSettings(t *testing.T) {
	for arg, want := range map[string]error{"-h": ErrHelp, "--help": ErrHelp, "-version": ErrVersion, "--version": ErrVersion} {
		if _, err := Load([]string{arg}, []string{"ETCD_SNAPSHOT_COUNT=bad"}); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", arg, err, want)
		}
	}
}

func TestMeaninglessSettingsGetOneNoticeThatHoldsNoValue(t *testing.T) {
	c := mustLoad(t, "--enable-v2 --backend-batch-limit 5 --discovery-password=secret --experimental-enable-lease-checkpoint --proxy=off --pre-vote=1 --discovery=",
		"ETCD_BACKEND_BATCH_LIMIT=5")
	wantEqual(t, c.Warnings, []string{"these settings have no effect in Tenure: LeaseCheckpoint, backend-batch-limit, discovery-password, enable-v2, pre-vote"})
}

func TestVariableAndFlagMayAgreeButNotDiffer(t *testing.T) {
	c := mustLoad(t, "--listen-client-urls=http://127.0.0.1:1,http://127.0.0.1:2 --auto-tls=false",
		"ETCD_LISTEN_CLIENT_URLS=http://127.0.0.1:2, http://127.0.0.1:1", "ETCD_AUTO_TLS=0", "ETCD_NAME=n", "ETCD_WAL_DIR=")
	wantEqual(t, []any{c.Name, len(c.ListenClientURLs), len(c.Warnings)}, []any{"n", 2, 0})

	_, err := Load([]string{"--data-dir=a"}, []string{"ETCD_DATA_DIR=b"})
	wantError(t, err, `ETCD_DATA_DIR is "b" but --data-dir is "a"`)
}

func TestUnknownVariablesWarnWithoutTheirValues(t *testing.T) {
	c := mustLoad(t, "", "ETCD_DATADIR=x", "ETCD_ROOT_PASSWORD=secret", "ETCDCTL_API=3")
	wantEqual(t, c.Warnings, []string{
		`ignoring unknown variable "ETCD_DATADIR"; did you mean ETCD_DATA_DIR?`,
		`ignoring unknown variable "ETCD_ROOT_PASSWORD"`,
	})
}

func TestClearTextBesideCertificatesEarnsAWarning(t *testing.T) {
	c := mustLoad(t, "--cert-file=c --key-file=k --listen-client-urls=http://127.0.0.1:1,https://127.0.0.1:2 --listen-metrics-urls=http://127.0.0.1:3")
	wantEqual(t, c.Warnings, []string{"http://127.0.0.1:1 is served without TLS: it encrypts nothing and checks no certificate"})
}
