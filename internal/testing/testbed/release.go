package testbed

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
)

// format1Commit is the last commit that knows only format 1.
const format1Commit = "e9f5b5a"

var errNoHistory = errors.New("this checkout's git history lacks the commit")

var format1Tenure = sync.OnceValues(func() (string, error) {
	source, err := checkOut(format1Commit)
	if err != nil {
		return "", err
	}
	return buildIn(source, format1Commit, []string{"go.mod", "go.sum"}, []string{"./cmd/tenure"})
})

// Format1Tenure returns the path of the last release of format 1, built from the
// git history. It skips the test in a copy of the source that has no history.
func Format1Tenure(t testing.TB) string {
	t.Helper()
	if _, err := format1Tenure(); errors.Is(err, errNoHistory) {
		t.Skip(err)
	}
	return built(t, format1Tenure)
}

// checkOut returns a directory with the files of a commit.
func checkOut(commit string) (string, error) {
	lock, err := lockFile("source.lock", syscall.LOCK_EX)
	if err != nil {
		return "", err
	}
	defer func() { _ = lock.Close() }()
	dir := filepath.Join(filepath.Dir(lock.Name()), "source-"+commit)
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	root, err := moduleRoot()
	if err != nil {
		return "", err
	}
	zipped, err := exec.Command("git", "-C", root, "archive", "--format=zip", commit).Output()
	if err != nil {
		return "", fmt.Errorf("%w %s: %w", errNoHistory, commit, err)
	}
	archive, err := zip.NewReader(bytes.NewReader(zipped), int64(len(zipped)))
	if err != nil {
		return "", err
	}
	draft := dir + ".new"
	if err := errors.Join(os.RemoveAll(draft), os.CopyFS(draft, archive)); err != nil {
		return "", err
	}
	return dir, os.Rename(draft, dir)
}
