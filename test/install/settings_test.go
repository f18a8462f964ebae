// Package install_test checks what an operator meets first: the packages, the
// command line and the configuration file.
package install_test

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

const readyLine = "ready to serve client requests"

// servesAPut starts a server on ports of its own, and writes and reads a key.
func servesAPut(t *testing.T, cmd *exec.Cmd) *testbed.Process {
	t.Helper()
	url := testbed.URL(t)
	cmd.Env = append(cmd.Env, "ETCD_LISTEN_CLIENT_URLS="+url, "ETCD_LISTEN_PEER_URLS="+testbed.URL(t))
	p := testbed.Launch(t, cmd)
	p.WaitLog(readyLine)
	putAndGet(t, url)
	return p
}

func putAndGet(t *testing.T, url string) *clientv3.Client {
	t.Helper()
	client := testbed.Connect(t, testbed.ClientConfig(url))
	if _, err := client.Put(testbed.Context(t), "greeting", url); err != nil {
		t.Fatal(err)
	}
	got, err := client.Get(testbed.Context(t), "greeting")
	if err != nil || len(got.Kvs) != 1 || string(got.Kvs[0].Value) != url {
		t.Fatalf("got %v, %v", got, err)
	}
	return client
}

func TestFileTakesDurationsWithUnitsAndInNanoseconds(t *testing.T) {
	t.Parallel()
	url := testbed.URL(t)
	file := testbed.WriteFile(t, "tenure.yaml", fmt.Appendf(nil, `
listen-client-urls: %s
listen-peer-urls: %s
grpc-keepalive-timeout: 40s
watch-progress-notify-interval: 1s
grpc-keepalive-interval: 7200000000000
`, url, testbed.URL(t)))
	testbed.Launch(t, testbed.Command(testbed.Tenure(t), "--config-file", file)).WaitLog(readyLine)

	first := <-putAndGet(t, url).Watch(testbed.Context(t), "idle", clientv3.WithProgressNotify())
	if !first.IsProgressNotify() {
		t.Errorf("an idle watch got %+v, want progress", first)
	}
}

func TestSameSettingAsVariableAndFlagIsAccepted(t *testing.T) {
	t.Parallel()
	url, dir := testbed.URL(t), t.TempDir()
	cmd := testbed.Command(testbed.Tenure(t), "--name=a", "--data-dir="+dir, "--listen-client-urls="+url, "--listen-peer-urls="+testbed.URL(t))
	cmd.Env = append(cmd.Env, "ETCD_NAME=a", "ETCD_DATA_DIR="+dir, "ETCD_LISTEN_CLIENT_URLS="+url)
	testbed.Launch(t, cmd).WaitLog(readyLine)
	putAndGet(t, url)
}

func TestFlagsOfOlderManifestsStillWork(t *testing.T) {
	t.Parallel()
	p := servesAPut(t, testbed.Command(testbed.Tenure(t),
		"-name", "version", // one dash, and a value that is also a subcommand
		"--experimental-initial-corrupt-check=true", "--experimental-corrupt-check-time=3h", "--enable-v2", "--max-wals=5"))
	if want := "no effect in Tenure: enable-v2, max-wals"; strings.Count(p.Log(), want) != 1 {
		t.Errorf("want one notice %q in:\n%s", want, p.Log())
	}
}

func TestUnixSocketAndSeparateHTTPPortAndLogDirectoryWork(t *testing.T) {
	t.Parallel()
	httpURL, walDir := testbed.URL(t), t.TempDir()
	cmd := testbed.Command(testbed.Tenure(t), "--wal-dir="+walDir,
		"--listen-client-urls=unix://s", "--listen-client-http-urls="+httpURL, "--listen-peer-urls="+testbed.URL(t))
	cmd.Dir = shortTempDir(t)
	testbed.Launch(t, cmd).WaitLog(readyLine)
	putAndGet(t, "unix://"+filepath.Join(cmd.Dir, "s"))

	resp, err := http.Get(httpURL + "/health")
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		t.Errorf("/health: %s", resp.Status)
	}
	if written, _ := filepath.Glob(filepath.Join(walDir, "*")); len(written) == 0 {
		t.Error("nothing was written to --wal-dir")
	}
}

// shortTempDir leaves room in a socket's path, which t.TempDir may not.
func shortTempDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "tenure")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

func TestCommandLineAnswersWithoutServing(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		arg, want string
		fails     bool
	}{
		{"--version", "etcd Version: 3.7.0\n", false},
		{"version", "Tenure Version: ", false},
		{"-h", "--quota-backend-bytes BYTES (default 8GiB)", false},
		{"help", "--cache-bytes BYTES", false},
		{"--data-dri=x", "did you mean --data-dir?", true},
		{"vers", "Did you mean this?", true},
		{"--discovery-token=x", "no discovery service", true},
	} {
		out, err := testbed.Run(t, testbed.Tenure(t), tc.arg)
		if (err != nil) != tc.fails || !strings.Contains(out, tc.want) {
			t.Errorf("tenure %s: got %v and %q, want %q", tc.arg, err, out, tc.want)
		}
	}
}

func TestEveryFlagInEtcdsHelpIsKnown(t *testing.T) {
	t.Parallel()
	help, _ := testbed.Run(t, testbed.Etcd(t), "--help")
	flags := regexp.MustCompile(`(?m)^  --[a-z0-9-]+`).FindAllString(help, -1)
	if len(flags) < 100 {
		t.Fatalf("found only %d flags in:\n%s", len(flags), help)
	}
	for _, flag := range flags {
		_, err := config.Load([]string{strings.TrimSpace(flag)}, nil)
		if err != nil && strings.Contains(err.Error(), "unknown flag") {
			t.Error(err)
		}
	}
}
