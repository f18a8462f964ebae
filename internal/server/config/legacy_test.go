package config

import (
	"os"
	"strings"
	"testing"
	"time"
)

func TestEveryFlagOfEtcdIsKnown(t *testing.T) {
	names, err := os.ReadFile("testdata/etcd-flags.txt")
	if err != nil {
		t.Fatal(err)
	}
	l := newLoader()
	for name := range strings.Lines(string(names)) {
		if _, ok := l.resolve(strings.TrimSpace(name)); !ok && !strings.HasPrefix(name, "#") {
			t.Errorf("unknown flag --%s", name)
		}
	}
}

func TestHarmlessValuesEarnOnlyAWarning(t *testing.T) {
	for _, tc := range []struct {
		line, warning string
		get           func(*Config) any
		want          any
	}{
		{"pre-vote: false", "no effect in Tenure: pre-vote", nil, nil},
		{"next-cluster-version-compatible: true", "no effect", nil, nil},
		{"member-name-prefix: shoot", `ignoring unknown setting "member-name-prefix"`, nil, nil},
		{"grpc-additional-server-options: []", "ignoring unknown setting", nil, nil},
		{"max_wals: 5", "did you mean max-wals?", nil, nil},
		{"peer-transport-security: {server-name: a}", "ignoring unknown setting", nil, nil},
		{"discovery: https://discovery.example.test/token", "no effect", nil, nil},
		{"discovery-config: {endpoints: [a]}", "no effect", nil, nil},
		{"discovery-srv-name: a", "no effect", nil, nil},
		{"feature-gates: AllAlpha=true", "no effect", nil, nil},
		{"cert-file: /absent", "served without TLS", nil, nil},
		{"feature-gates: SetMemberLocalAddr=true", "", func(c *Config) any { return c.DialFromPeerURL }, true},
		{"Data-Dir: /d", "", func(c *Config) any { return c.DataDir }, "/d"},
		{"experimental-snapshot-catch-up-entries: 7", "", func(c *Config) any { return c.CatchUpEntries }, uint64(7)},
		{"grpc-keepalive-interval: -1s", "", func(c *Config) any { return c.KeepAliveInterval }, time.Duration(0)},
		{"grpc-keepalive-timeout: 40", "add a unit, as in 40s", func(c *Config) any { return c.KeepAliveTimeout }, 20 * time.Second},
		{"auth-token-ttl: 0", "using 300", func(c *Config) any { return c.AuthTokenTTL }, 5 * time.Minute},
		{"auth-token: jwt,kid=a,ttl=1m", `unknown option "kid"`, func(c *Config) any { return c.AuthToken }, "jwt,ttl=1m"},
		{"bcrypt-cost: 0", "using 10", func(c *Config) any { return c.BcryptCost }, 10},
		{"max-request-bytes: 4294967296", "using 1GiB", func(c *Config) any { return c.MaxRequestBytes }, 1 << 30},
		{"log-level: dpanic", "using panic", func(c *Config) any { return c.Log.Level }, "panic"},
		{`log-rotation-config-json: '{"filename": "", "maxage": 3}'`, "", func(c *Config) any { return c.Log.Rotation.MaxDays }, 3},
		{"{auto-compaction-mode: revision, auto-compaction-retention: 5m}", "all history is kept", func(c *Config) any { return c.CompactRevisions }, int64(0)},
	} {
		t.Run(tc.line, func(t *testing.T) {
			c, err := loadFile(t, tc.line)
			if err != nil {
				t.Fatal(err)
			}
			if got := strings.Join(c.Warnings, "\n"); !strings.Contains(got, tc.warning) || tc.warning == "" && got != "" {
				t.Errorf("the warnings are %q, want %q", got, tc.warning)
			}
			if tc.get != nil {
				wantEqual(t, tc.get(c), tc.want)
			}
		})
	}
}
