//go:build unix

package target

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestOnlyOurOwnOldDraftsAreRemoved(t *testing.T) {
	d := &directory{root: t.TempDir()}
	check(t, os.Mkdir(d.path(draftsFolder), 0o700))
	for _, name := range []string{"novel.txt", draftPrefix + "1"} {
		path := filepath.Join(d.path(draftsFolder), name)
		check(t, os.WriteFile(path, nil, 0o600))
		check(t, os.Chtimes(path, time.Time{}, time.Now().Add(-2*abandonedAfter)))
	}
	check(t, d.Create(t.Context(), "segments/1", nil))
	if left, err := d.List(t.Context(), draftsFolder, ""); len(left) != 1 || left[0].Name != "novel.txt" {
		t.Errorf("the folder holds %v, %v", left, err)
	}
}

func TestNothingIsWrittenToABareMountPoint(t *testing.T) {
	d := &directory{root: filepath.Join(t.TempDir(), "share")}
	check(t, d.Create(t.Context(), "segments/1", nil))
	check(t, os.Rename(d.root, d.root+".away"))
	check(t, os.Mkdir(d.root, 0o700))
	if err := d.Create(t.Context(), "segments/2", nil); err == nil || !strings.Contains(err.Error(), "mount it again") {
		t.Fatalf("while the share was away, it gave %v", err)
	}
	check(t, os.Remove(d.root))
	check(t, os.Rename(d.root+".away", d.root))
	// A job that removes empty directories does no harm.
	check(t, os.Remove(d.path(draftsFolder)))
	check(t, d.Create(t.Context(), "segments/2", nil))
}

func TestWhatRootWritesBelongsToTheTargetsOwner(t *testing.T) {
	const owner = 4321
	d := &directory{root: t.TempDir()}
	if err := os.Chown(d.root, owner, owner); err != nil {
		t.Skip("it needs root: ", err)
	}
	check(t, d.Create(t.Context(), "verified/1", nil))
	for _, name := range []string{draftsFolder, "verified", "verified/1"} {
		var info syscall.Stat_t
		check(t, syscall.Stat(d.path(name), &info))
		if info.Uid != owner {
			t.Errorf("%s belongs to %d", name, info.Uid)
		}
	}
}
