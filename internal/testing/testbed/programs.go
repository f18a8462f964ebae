// Package testbed runs real servers for tests: Tenure, etcd as the reference,
// and kube-apiserver as a client.
//
// Everything it starts listens on loopback only, on ports that no other test
// process is given, and is killed when the test ends. A failed test prints the
// end of each process's log. A server that panicked or reported a data race
// fails the test even if no assertion noticed.
package testbed

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// keepUnused is how long a superseded build stays in the cache. It exceeds any
// test run, because a test may restart its server at any moment.
const keepUnused = time.Hour

var (
	tenure  = sync.OnceValues(buildTenure)
	etcd    = reference("", "etcd", "go.etcd.io/etcd/server/v3")
	etcdctl = reference("", "etcdctl", "go.etcd.io/etcd/etcdctl/v3")
	etcdutl = reference("", "etcdutl", "go.etcd.io/etcd/etcdutl/v3")
)

// Tenure returns the path of cmd/tenure built from this checkout, or
// $TESTBED_TENURE if that is set. $TESTBED_RACE=1 adds the race detector.
func Tenure(t testing.TB) string { t.Helper(); return built(t, tenure) }

// Etcd returns the path of the etcd server that tools/go.mod pins. Like Etcdctl
// and Etcdutl it is taken from the directory $TESTBED_ETCD_DIR if that is set.
func Etcd(t testing.TB) string { t.Helper(); return built(t, etcd) }

// Etcdctl returns the path of the etcdctl that tools/go.mod pins.
func Etcdctl(t testing.TB) string { t.Helper(); return built(t, etcdctl) }

// Etcdutl returns the path of the etcdutl that tools/go.mod pins.
func Etcdutl(t testing.TB) string { t.Helper(); return built(t, etcdutl) }

// Etcd34 returns $TESTBED_ETCD34, the path of an etcd 3.4 server. Only tests
// with the build tag "clients" may call it.
func Etcd34(t testing.TB) string { t.Helper(); return installed(t, "TESTBED_ETCD34") }

// KubeAPIServer returns $TESTBED_KUBE_APISERVER. Only tests with the build tag "clients" may call it.
func KubeAPIServer(t testing.TB) string { t.Helper(); return installed(t, "TESTBED_KUBE_APISERVER") }

func installed(t testing.TB, variable string) string {
	t.Helper()
	path := os.Getenv(variable)
	if path == "" {
		t.Fatalf("%s is not set: run this test with test/clients/run, which installs the program", variable)
	}
	return path
}

func built(t testing.TB, program func() (string, error)) string {
	t.Helper()
	path, err := program()
	must(t, err)
	return path
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func buildTenure() (string, error) {
	if path := os.Getenv("TESTBED_TENURE"); path != "" {
		return path, nil
	}
	args := []string{"./cmd/tenure"}
	if os.Getenv("TESTBED_RACE") == "1" {
		args = append([]string{"-race"}, args...)
	}
	return build("tenure", ".", []string{"go.mod", "go.sum", "cmd/tenure", "internal"}, args)
}

// reference builds one of etcd's programs from the module in tools, or from one
// in a directory beneath it. $TESTBED_ETCD_DIR has the same directories.
func reference(module, name, pkg string) func() (string, error) {
	return sync.OnceValues(func() (string, error) {
		if dir := os.Getenv("TESTBED_ETCD_DIR"); dir != "" {
			return filepath.Join(dir, module, name), nil
		}
		return build(strings.TrimPrefix(module+"."+name, "."), filepath.Join("tools", module), []string{"go.mod", "go.sum"}, []string{pkg})
	})
}

// build links a program once for all test processes. The result is named after
// its sources, so a later edit never changes a file that a test is running.
func build(name, module string, sources, args []string) (string, error) {
	root, err := moduleRoot()
	if err != nil {
		return "", err
	}
	return buildIn(filepath.Join(root, module), name, sources, args)
}

func buildIn(dir, name string, sources, args []string) (string, error) {
	lock, err := lockFile(name+".lock", syscall.LOCK_EX)
	if err != nil {
		return "", err
	}
	defer func() { _ = lock.Close() }()

	sum, err := fingerprint(dir, sources, args)
	if err != nil {
		return "", err
	}
	prefix := filepath.Join(filepath.Dir(lock.Name()), name+"-")
	path := filepath.Join(prefix+sum, name)
	if _, err := os.Stat(path); err != nil {
		prune(prefix)
		cmd := exec.Command("go", append([]string{"build", "-buildvcs=false", "-ldflags=-w", "-o", path + ".new"}, args...)...)
		cmd.Dir = dir
		if out, err := cmd.CombinedOutput(); err != nil {
			return "", fmt.Errorf("build %s: %w\n%s", name, err, out)
		}
		if err := os.Rename(path+".new", path); err != nil {
			return "", err
		}
	}
	now := time.Now()
	return path, os.Chtimes(filepath.Dir(path), now, now)
}

// fingerprint hashes what a build depends on. Reading the files also tells
// "go test" that its cached results depend on them.
func fingerprint(dir string, sources, args []string) (string, error) {
	hash := sha256.New()
	hash.Write(fmt.Append(nil, runtime.Version(), args))
	for _, source := range sources {
		err := filepath.WalkDir(filepath.Join(dir, source), func(path string, entry fs.DirEntry, err error) error {
			switch {
			case err != nil:
				return err
			case entry.Name() == "testdata" || entry.Name() == "testbed":
				return fs.SkipDir
			case entry.IsDir() || strings.HasSuffix(path, "_test.go"):
				return nil
			}
			content, err := os.ReadFile(path)
			hash.Write(fmt.Append(nil, strings.TrimPrefix(path, dir), len(content)))
			hash.Write(content)
			return err
		})
		if err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%.8x", hash.Sum(nil)), nil
}

// prune removes old builds. A failure costs only disk space.
func prune(prefix string) {
	builds, _ := filepath.Glob(prefix + "*")
	for _, dir := range builds {
		if info, err := os.Stat(dir); err == nil && time.Since(info.ModTime()) > keepUnused {
			_ = os.RemoveAll(dir)
		}
	}
}

// Root returns the root directory of the checkout.
func Root(t testing.TB) string { t.Helper(); return built(t, moduleRoot) }

var moduleRoot = sync.OnceValues(func() (string, error) {
	out, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return "", fmt.Errorf("find the module: %w", err)
	}
	return filepath.Dir(strings.TrimSpace(string(out))), nil
})

// lockFile locks a file in the directory that all of this user's test processes
// share. Closing the file, or exiting, releases it.
func lockFile(name string, how int) (*os.File, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, err
	}
	dir := filepath.Join(cache, "tenure-testbed")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(filepath.Join(dir, name), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), how); err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}
