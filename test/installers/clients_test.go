//go:build clients

package installers

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestPromtoolAcceptsTheRulesAndTheDashboardsQueries(t *testing.T) {
	t.Parallel()
	var rules []map[string]string
	for _, query := range dashboardQueries(t) {
		rules = append(rules, map[string]string{"record": "panel", "expr": strings.ReplaceAll(query, "$__rate_interval", "1m")})
	}
	panels, err := json.Marshal(map[string]any{"groups": []any{map[string]any{"name": "dashboard", "rules": rules}}})
	check(t, err)
	dir := filepath.Join(testbed.Root(t), "deploy", "monitoring")
	for _, args := range [][]string{
		{"check", "rules", "--lint-fatal", filepath.Join(dir, "alerts.yaml")},
		{"test", "rules", filepath.Join(dir, "alerts_test.yaml")},
		{"check", "rules", "--lint=none", testbed.WriteFile(t, "panels.json", panels)},
	} {
		if printed, err := testbed.Run(t, "promtool", args...); err != nil {
			t.Errorf("promtool %s: %v\n%s", args, err, printed)
		}
	}
}

// patroniDiscovery runs Patroni's own discovery, with its argument as the only SRV record.
const patroniDiscovery = `
import sys, types
from patroni.dcs.etcd import AbstractEtcdClientWithFailover as Client
record = tuple(sys.argv[1].split(":"))
dns = types.SimpleNamespace(read_timeout=60, get_srv_record=lambda name: [record] if name.startswith("_etcd-server._tcp") else [])
print(*Client._get_machines_cache_from_srv(dns, "example.test"))
`

func TestPatroniFindsTheClientURLsThroughThePeerPort(t *testing.T) {
	t.Parallel()
	m := testbed.Start(t, testbed.Options{}).Members[0]
	addMember(t, m, "unstarted", testbed.URL(t), "--learner")
	printed, err := testbed.Run(t, "/usr/bin/python3", "-c", patroniDiscovery, strings.TrimPrefix(m.PeerURL, "http://"))
	if err != nil || strings.TrimSpace(printed) != m.ClientURL {
		t.Errorf("Patroni found %q: %v", printed, err)
	}
}
