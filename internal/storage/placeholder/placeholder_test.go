package placeholder

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, fsys vfs.FS, path, text string) {
	t.Helper()
	check(t, fsys.MkdirAll(fsys.PathDir(path), 0o700))
	file, err := fsys.Create(path, vfs.WriteCategoryUnspecified)
	check(t, err)
	_, err = file.Write([]byte(text))
	check(t, errors.Join(err, file.Close()))
}

func wantFiles(t *testing.T, fsys vfs.FS, want ...string) {
	t.Helper()
	names, err := fsys.List("/d")
	check(t, err)
	var got []string
	for _, name := range slices.Sorted(slices.Values(names)) {
		info, err := fsys.Stat("/d/" + name)
		check(t, err)
		got = append(got, fmt.Sprint(name, " ", info.Size()))
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestNamesStayUntilASweepWhichSparesTheOnesInUseAgain(t *testing.T) {
	fsys := New(vfs.NewMem(), "/d", ".x")
	for _, name := range []string{"a.x", "b.x", "c.x", "other.y"} {
		write(t, fsys, "/d/"+name, "abc")
	}
	write(t, fsys, "/d/crashed.x", "")
	check(t, errors.Join(fsys.Remove("/d/a.x"), fsys.Remove("/d/c.x"), fsys.Remove("/d/other.y"), fsys.Remove("/d/crashed.x")))
	check(t, fsys.Rename("/d/b.x", "/d/a.x"))
	wantFiles(t, fsys, "a.x 3", "b.x 0", "c.x 0")
	write(t, fsys, "/d/c.x", "new!")
	fsys.Sweep()
	wantFiles(t, fsys, "a.x 3", "c.x 4")
}

func TestPlaceholdersAreBounded(t *testing.T) {
	fsys := New(vfs.NewMem(), "/d", ".x")
	for i := range MaxFiles + 1 {
		name := fmt.Sprintf("/d/%d.x", i)
		write(t, fsys, name, "abc")
		check(t, fsys.Remove(name))
	}
	wantFiles(t, fsys, fmt.Sprint(MaxFiles, ".x 0"))
}
