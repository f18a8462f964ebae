package config

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf16"
)

// sampleAsFlags says what testdata/member.yaml says.
const sampleAsFlags = `--name infra1 --data-dir /var/lib/tenure --snapshot-count 20000 --quota-backend-bytes 4GiB
	--heartbeat-interval 200 --election-timeout 2000 --auto-compaction-retention 1h
	--listen-client-urls https://10.0.0.1:2379,https://127.0.0.1:2379 --advertise-client-urls https://10.0.0.1:2379
	--listen-peer-urls https://10.0.0.1:2380
	--initial-cluster infra1=https://10.0.0.1:2380,infra2=https://10.0.0.2:2380,infra3=https://10.0.0.3:2380
	--grpc-keepalive-timeout 40s --grpc-keepalive-interval 1h --enable-pprof --log-outputs stderr,stdout
	--cert-file /pki/server.crt --key-file /pki/server.key --client-cert-auth --trusted-ca-file /pki/ca.crt
	--peer-cert-file /pki/peer.crt --peer-key-file /pki/peer.key --peer-cert-allowed-cn infra2,infra3 --socket-reuse-port`

func sample(t testing.TB) string {
	data, err := os.ReadFile("testdata/member.yaml")
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func writeConfig(t testing.TB, content string) string {
	file := filepath.Join(t.TempDir(), "c.yaml")
	if err := os.WriteFile(file, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}

func loadFile(t testing.TB, content string) (*Config, error) {
	return Load([]string{"--config-file", writeConfig(t, content)}, nil)
}

func TestFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	plain := sample(t)
	wide, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\uFEFF"+plain)))
	for name, content := range map[string]string{
		"plain":            plain,
		"CRLF":             strings.ReplaceAll(plain, "\n", "\r\n"),
		"BOM":              "\uFEFF" + plain,
		"UTF-16":           string(wide),
		"no final newline": strings.TrimSpace(plain),
		"trailing blanks":  strings.ReplaceAll(plain, "\n", "  \n"),
		"document marks":   "---\n" + plain + "---\n",
		"quoted":           regexp.MustCompile(`(?m): ([\w/].*)$`).ReplaceAllString(plain, `: "$1"`),
		"bare":             strings.NewReplacer(`"`, "", "'", "").Replace(plain),
		"YAML 1.1 truth":   strings.ReplaceAll(plain, "true", "Yes"),
		"empty keys":       plain + "cors:\nmax-txn-ops: ''\ncipher-suites: []\nlog-level: ~\ndiscovery-config:\n",
	} {
		t.Run(name, func(t *testing.T) {
			got, err := loadFile(t, content)
			if err != nil {
				t.Fatal(err)
			}
			wantEqual(t, got, mustLoad(t, sampleAsFlags))
		})
	}
}

func TestFileTakesYAMLsOwnForms(t *testing.T) {
	for content, flags := range map[string]string{
		`{"name": "a", "auto-tls": false}`:                         "--name=a",
		"name: 007":                                                "--name=007",
		"quota-backend-bytes: 1.073741824e+09":                     "--quota-backend-bytes=1GiB",
		"feature-gates: {InitialCorruptCheck: true}":               "--feature-gates=InitialCorruptCheck=true",
		"initial-cluster:\n  default: http://a:1\n  b: http://b:1": "--initial-cluster=default=http://a:1,b=http://b:1",
		"client-transport-security: &tls\n  trusted-ca-file: ca\n  crl-file: a\npeer-transport-security:\n  crl-file: b\n  <<: *tls": "--trusted-ca-file=ca --peer-trusted-ca-file=ca --client-crl-file=a --peer-crl-file=b",
	} {
		t.Run(content, func(t *testing.T) {
			got, err := loadFile(t, content)
			if err != nil {
				t.Fatal(err)
			}
			wantEqual(t, got, mustLoad(t, flags))
		})
	}
}

func TestFileErrorsNameTheLine(t *testing.T) {
	for content, want := range map[string]string{
		"name: a\ndata_dir: b":                              `c.yaml:2: unknown setting "data_dir"; did you mean data-dir?`,
		"\n\nsnapshot-count: many":                          `c.yaml:3: snapshot-count: cannot use "many"`,
		"cors: *\nname: a\n":                                "c.yaml is not valid YAML",
		"name: a\nmetrics: basic\n\tcors: b\nwal-dir: c":    "c.yaml is not valid YAML: yaml: line 2: found a tab",
		"name: a\nwal-dir: caf\xe9\ncors: b\n":              "UTF-8",
		"name: a\n---\nname: b":                             "c.yaml:3: a second document",
		"ETCD_NAME=a":                                       `c.yaml:1: want lines of the form "key: value"`,
		"name: [a, b]":                                      "c.yaml:1: name: want a single value",
		"name: “a”":                                         "c.yaml:1: name: “a” has typographic quotes",
		"cors: &a [*a]":                                     "c.yaml:1: cors: want a list of plain values",
		"peer-transport-security:\n  client-cert-aut: true": "c.yaml:2: peer-transport-security has no setting \"client-cert-aut\"; did you mean client-cert-auth?",
		"config-file: other":                                "c.yaml:1: one configuration file cannot name another",
	} {
		t.Run(want, func(t *testing.T) {
			_, err := loadFile(t, content)
			wantError(t, err, want)
		})
	}
}

func TestUnreadableFilesAreRefused(t *testing.T) {
	_, err := Load([]string{"--config-file", filepath.Join(t.TempDir(), "absent")}, nil)
	wantError(t, err, "absent: no such file")
	_, err = loadFile(t, strings.Repeat("#", maxFileBytes+1))
	wantError(t, err, "too large")
}

func TestFileReplacesFlagsAndVariablesAndSaysSo(t *testing.T) {
	file := writeConfig(t, "name: first\nname: second\n")
	c := mustLoad(t, "--force-new-cluster", "ETCD_CONFIG_FILE="+file, "ETCD_NAME=env")
	wantEqual(t, []any{c.Name, c.ForceNewCluster}, []any{"second", false})
	wantEqual(t, c.Warnings, []string{
		"the configuration file replaces flags and variables; ignoring ETCD_NAME, --force-new-cluster",
		file + ":2: name overrides " + file + ":1: name",
	})
}

func TestHoldOnTheFormatCountsBesideAFile(t *testing.T) {
	file := writeConfig(t, "name: a\n")
	for _, c := range []*Config{
		mustLoad(t, "--hold-format --config-file="+file),
		mustLoad(t, "--config-file="+file, "ETCD_HOLD_FORMAT=true"),
	} {
		wantEqual(t, []any{c.HoldFormat, len(c.Warnings)}, []any{true, 0})
	}
}

func TestEmptyFileEarnsAWarning(t *testing.T) {
	file := writeConfig(t, "# nothing\n")
	wantEqual(t, mustLoad(t, "--config-file="+file).Warnings, []string{file + " holds no settings; using the defaults"})
}
