package install_test

import (
	"debug/elf"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/version"
)

// run waits with no deadline of its own, because a cold build takes minutes.
func run(t *testing.T, dir string, env []string, program string, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), env...)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
}

func TestGoInstallServesAPutOutsideTheCheckout(t *testing.T) {
	t.Parallel()
	bin := t.TempDir()
	run(t, testbed.Root(t), []string{"GOBIN=" + bin}, "go", "install", "./cmd/tenure")
	if code := servesAPut(t, testbed.Command(filepath.Join(bin, "tenure"))).Stop(); code != 0 {
		t.Errorf("SIGTERM gave exit status %d", code)
	}
}

func TestPackagesServeAPut(t *testing.T) {
	t.Parallel()
	dist := t.TempDir()
	// Setting GOFLAGS drops -trimpath, which would compile every dependency again.
	run(t, dist, []string{"DIST=" + dist, "GOFLAGS=" + os.Getenv("GOFLAGS")},
		filepath.Join(testbed.Root(t), "scripts/package"), "linux/"+runtime.GOARCH)
	run(t, dist, nil, "sha256sum", "--check", "SHA256SUMS")

	t.Run("archive", func(t *testing.T) {
		name := fmt.Sprintf("tenure-%s-linux-%s", version.Tenure, runtime.GOARCH)
		run(t, dist, nil, "tar", "-xzf", name+".tar.gz")
		program := filepath.Join(dist, name, "tenure")
		wantStatic(t, program)
		servesAPut(t, testbed.Command(program))
	})
	t.Run("deb", func(t *testing.T) {
		root := t.TempDir()
		run(t, dist, nil, "dpkg-deb", "--extract", fmt.Sprintf("tenure_%s_%s.deb", version.Tenure, runtime.GOARCH), root)
		startUnit(t, root)
		startBackupUnit(t, root)
		if _, err := os.Stat(filepath.Join(root, "var/lib/tenure/data")); err != nil {
			t.Errorf("the data is not in the unit's state directory: %v", err)
		}
	})
}

func wantStatic(t *testing.T, program string) {
	f, err := elf.Open(program)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	if f.Section(".interp") != nil {
		t.Errorf("%s needs a dynamic loader", program)
	}
}

// lineFinder returns a function that finds the lines of a file beneath root that match a pattern.
func lineFinder(t *testing.T, root string) func(file, pattern string) [][]string {
	return func(file, pattern string) [][]string {
		content, err := os.ReadFile(filepath.Join(root, file))
		found := regexp.MustCompile("(?m)^"+pattern+"$").FindAllStringSubmatch(string(content), -1)
		if found == nil {
			t.Fatalf("%s has no line %s: %v", file, pattern, err)
		}
		return found
	}
}

// startBackupUnit runs that unit's command with its default settings, on a member of its own.
func startBackupUnit(t *testing.T, root string) {
	find := lineFinder(t, root)
	const unit = "lib/systemd/system/tenure-backup.service"
	settings := find(unit, "EnvironmentFile=(.*)")[0][1]
	if info, err := os.Stat(filepath.Join(root, settings)); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("%s is for secrets, and is %v, %v", settings, info, err)
	}
	line := os.Expand(find(unit, "ExecStart=(.*)")[0][1], func(name string) string { return find(settings, name+"=(.*)")[0][1] })
	words := strings.Fields(regexp.MustCompile("(^|[ =])/").ReplaceAllString(line, "${1}"+root+"/"))
	if err := os.MkdirAll(filepath.Join(root, "var/cache", find(unit, "CacheDirectory=(.*)")[0][1]), 0o700); err != nil {
		t.Fatal(err)
	}
	cmd := testbed.Command(words[0], words[1:]...)
	cmd.Env = append(cmd.Env, "ETCDCTL_ENDPOINTS="+testbed.Start(t, testbed.Options{Program: words[0]}).Endpoints()[0])
	testbed.Launch(t, cmd).WaitLog("stored a base")
	if _, err := os.Stat(filepath.Join(root, "var/lib", find(unit, "StateDirectory=(.*)")[0][1], "bases")); err != nil {
		t.Errorf("the backup is not in the unit's state directory: %v", err)
	}
}

// startUnit does for the unit beneath root what systemd would: it runs its
// command with its variables, and expects to be told of readiness.
func startUnit(t *testing.T, root string) {
	find := lineFinder(t, root)
	const unit = "lib/systemd/system/tenure.service"
	cmd := testbed.Command(filepath.Join(root, find(unit, "ExecStart=(.*)")[0][1]))
	for _, line := range find(find(unit, "EnvironmentFile=-(.*)")[0][1], "ETCD_.*") {
		cmd.Env = append(cmd.Env, strings.Replace(line[0], "=/", "="+root+"/", 1))
	}
	if err := os.MkdirAll(filepath.Join(root, "var/lib", find(unit, "StateDirectory=(.*)")[0][1]), 0o700); err != nil {
		t.Fatal(err)
	}

	notify, err := net.ListenPacket("unixgram", filepath.Join(shortTempDir(t), "notify"))
	if err != nil {
		t.Fatal(err)
	}
	defer notify.Close()
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+notify.LocalAddr().String())
	servesAPut(t, cmd)

	message := make([]byte, 256)
	_ = notify.SetReadDeadline(time.Now().Add(testbed.Patience))
	if n, _, err := notify.ReadFrom(message); err != nil || !strings.Contains(string(message[:n]), "READY=1") {
		t.Errorf("systemd would have got %q, %v", message[:n], err)
	}
}

func TestClusterScriptRunsThreeMembersAndStopsThem(t *testing.T) {
	t.Parallel()
	ports := func() []any { return []any{testbed.Port(t), testbed.Port(t), testbed.Port(t)} }
	clients := ports()
	cmd := testbed.Command(filepath.Join(testbed.Root(t), "scripts/cluster"))
	cmd.Env = append(cmd.Env, "TENURE="+testbed.Tenure(t), "CLIENT_PORTS="+fmt.Sprint(clients...), "PEER_PORTS="+fmt.Sprint(ports()...))
	script := testbed.Launch(t, cmd)
	defer script.Stop() // SIGKILL would orphan the members.
	script.WaitLog("ETCDCTL_ENDPOINTS=")

	for _, port := range clients {
		list, err := putAndGet(t, fmt.Sprint("http://127.0.0.1:", port)).MemberList(testbed.Context(t))
		if err != nil || len(list.Members) != 3 {
			t.Fatalf("got %v, %v", list, err)
		}
	}

	var pids [3]int
	if _, err := fmt.Sscanf(script.Log(), "Serving as processes %d %d %d,", &pids[0], &pids[1], &pids[2]); err != nil {
		t.Fatalf("%v in %q", err, script.Log())
	}
	script.Stop()
	for _, pid := range pids {
		if syscall.Kill(pid, 0) == nil {
			t.Errorf("member %d outlived the script", pid)
		}
	}
}
