package datadir

import (
	"errors"
	"io/fs"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/tenure-db/tenure/internal/wire"
)

var someone = Identity{ClusterID: 0xcdf818194e3a8c32, MemberID: 7, DiskID: 9}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, opts Options) *Dir {
	t.Helper()
	d, err := Open(opts)
	check(t, err)
	t.Cleanup(func() { check(t, d.Close()) })
	return d
}

func create(t *testing.T, opts Options) {
	t.Helper()
	d := open(t, opts)
	check(t, WriteFile(d.fs, d.fs.PathJoin(d.StatePath(), "rows"), []byte("rows")))
	check(t, d.Init(someone, wire.Format1))
	check(t, d.Close())
}

func put(t *testing.T, path, text string) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o700))
	check(t, os.WriteFile(path, []byte(text), 0o600))
}

// tree describes every file under root, with the time it was last changed.
func tree(t *testing.T, root string) map[string]string {
	t.Helper()
	files := map[string]string{}
	check(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			text, _ := os.ReadFile(path) // A directory has none.
			files[path] = info.ModTime().String() + string(text)
		}
		return err
	}))
	return files
}

func TestIdentityAndStateOutlastARestartButTemporaryFilesDoNot(t *testing.T) {
	opts := Options{Path: filepath.Join(t.TempDir(), "a", "b"), WALDir: t.TempDir()}
	create(t, opts)
	put(t, opts.Path+"/member/tenure/tmp/snapshot", "x")
	d := open(t, opts)
	if id, ok := d.Identity(); !ok || id != someone {
		t.Errorf("identity = %v, %v", id, ok)
	}
	_, err := os.Stat(d.StatePath() + "/rows")
	check(t, err)
	if names, err := os.ReadDir(d.TempPath()); err != nil || len(names) > 0 {
		t.Errorf("temporary space holds %v, %v", names, err)
	}
	if d.Init(Identity{}, wire.Format1) == nil {
		t.Error("the identity was replaced")
	}
}

func TestASecondOpenIsRefused(t *testing.T) {
	opts := Options{Path: t.TempDir()}
	open(t, opts)
	if _, err := Open(opts); !errors.Is(err, ErrLocked) {
		t.Errorf("got %v", err)
	}
}

func TestARefusedDirectoryIsLeftUntouched(t *testing.T) {
	flipped := someone.encode(wire.Format1)
	flipped[30] ^= 1
	for name, c := range map[string]struct {
		created        bool
		remove, create string
		text           []byte
		want           error
	}{
		"newer":          {true, "", "member/tenure/identity", []byte("tenure format 99\nanything"), ErrNewer},
		"flipped bit":    {true, "", "member/tenure/identity", flipped, ErrDamaged},
		"empty identity": {true, "", "member/tenure/identity", nil, ErrDamaged},
		"no identity":    {true, "member/tenure/identity", "", nil, ErrDamaged},
		"no state":       {true, "member/tenure/state", "", nil, ErrDamaged},
		"no log":         {true, "member/tenure/log", "", nil, ErrDamaged},
		"another's log":  {true, "", "member/tenure/log/OWNER", Identity{}.ownerText(), ErrDamaged},
		"etcd's":         {false, "", "member/snap/db", []byte("db"), ErrForeign},
		"only the guard": {true, "member/tenure", "", nil, ErrDamaged},
		"half restored":  {false, "", RestoringName, nil, ErrDamaged},
		"etcd's member/": {false, "", "snap/db", []byte("db"), ErrForeign},
	} {
		t.Run(name, func(t *testing.T) {
			opts := Options{Path: t.TempDir()}
			if c.created {
				create(t, opts)
			}
			if c.remove != "" {
				check(t, os.RemoveAll(filepath.Join(opts.Path, c.remove)))
			} else {
				put(t, filepath.Join(opts.Path, c.create), string(c.text))
			}
			before := tree(t, opts.Path)
			_, err := Open(opts)
			if !errors.Is(err, c.want) {
				t.Fatalf("got %v, want %v", err, c.want)
			}
			if strings.Contains(err.Error(), "delete") && HasOwnData(vfs.Default, opts.Path) {
				t.Errorf("the advice would destroy data: %v", err)
			}
			if !maps.Equal(before, tree(t, opts.Path)) {
				t.Error("the directory changed")
			}
		})
	}
}

func TestOtherFilesAreNoReasonToRefuse(t *testing.T) {
	path := t.TempDir()
	for _, name := range []string{
		"lost+found/x", ".keep", "fixtures/peer/key.pem", "member.bak/snap/db", "wal/x", "config", "name", "tenure", "member/lost+found/x",
	} {
		put(t, filepath.Join(path, name), "text")
	}
	check(t, os.MkdirAll(path+"/member/snap", 0o700))
	t.Chdir(path) // A socket's path must be short.
	socket, err := net.Listen("unix", "localhost:2379")
	check(t, err)
	defer func() { _ = socket.Close() }()
	opts := Options{Path: path, WALDir: path + "/member/wal"}
	create(t, opts)
	if _, ok := open(t, opts).Identity(); !ok {
		t.Error("not whole")
	}
}

func TestDeletingMemberWipesANewDirectoryButNotOneBesideIt(t *testing.T) {
	for _, beside := range []bool{false, true} {
		path := t.TempDir()
		create(t, Options{Path: path, Beside: beside})
		_, err := os.Stat(path + "/member/wal")
		check(t, err)
		check(t, os.RemoveAll(path+"/member"))
		has := HasData(vfs.Default, path)
		if _, whole := open(t, Options{Path: path}).Identity(); whole != beside || has != beside {
			t.Errorf("beside = %v: whole = %v, has data = %v", beside, whole, has)
		}
	}
}

func TestNoMemberStartsEmptyInsideOrDirectlyAboveAnothersData(t *testing.T) {
	for name, fill := range map[string]func(path string){
		"new":    func(path string) { create(t, Options{Path: path}) },
		"beside": func(path string) { create(t, Options{Path: path, Beside: true}) },
		"etcd's": func(path string) { put(t, path+"/member/snap/db", "db") },
	} {
		root := t.TempDir()
		data := root + "/above/data"
		fill(data)
		before := tree(t, root)
		for _, path := range []string{root + "/above", data + "/data", data + "/member/wal", data + "/member/x/y"} {
			if _, err := Open(Options{Path: path}); !errors.Is(err, ErrForeign) || !strings.Contains(err.Error(), "--data-dir "+data) {
				t.Errorf("%s: %s: got %v", name, path, err)
			}
		}
		if !maps.Equal(before, tree(t, root)) {
			t.Errorf("%s: a refusal left files", name)
		}
		open(t, Options{Path: root + "/above/sibling"})
	}
}

func TestAWholeMemberPutInPlaceSupersedesTheDataBesideIt(t *testing.T) {
	path := t.TempDir()
	staging := t.TempDir()
	create(t, Options{Path: path, Beside: true})
	create(t, Options{Path: staging})
	check(t, os.RemoveAll(path+"/member"))
	check(t, os.Rename(staging+"/member", path+"/member"))
	d := open(t, Options{Path: path})
	if _, err := os.Stat(d.Superseded() + "/state/rows"); err != nil || d.IsBeside() {
		t.Errorf("it opened %s, and the old data gives %v", d.OwnPath(), err)
	}
}

func TestAMistypedPathDoesNotClearAnotherMembersLog(t *testing.T) {
	wal := t.TempDir()
	create(t, Options{Path: t.TempDir(), WALDir: wal})
	if _, err := Open(Options{Path: t.TempDir(), WALDir: wal}); !errors.Is(err, ErrDamaged) {
		t.Errorf("got %v", err)
	}
}

func TestAMemberDoesNotStartEmptyBesideEtcdsLog(t *testing.T) {
	wal := t.TempDir()
	put(t, wal+"/0-0.wal", "")
	if _, err := Open(Options{Path: t.TempDir(), WALDir: wal}); !errors.Is(err, ErrForeign) {
		t.Errorf("got %v", err)
	}
}

func TestSetAsideKeepsTheOldFilesAndAbandonKeepsNothing(t *testing.T) {
	opts := Options{Path: t.TempDir(), WALDir: t.TempDir()}
	create(t, opts)
	aside, err := open(t, opts).SetAside(time.Now())
	check(t, err)
	d := open(t, opts)
	if _, ok := d.Identity(); ok {
		t.Fatal("not fresh")
	}
	check(t, d.Abandon())
	if _, err := os.Stat(d.OwnPath()); err == nil {
		t.Error("an abandoned directory remains")
	}
	_, err = os.Stat(aside + "/state/rows")
	check(t, err)
}

func TestAPowerCutDuringCreationLeavesItFreshOrWhole(t *testing.T) {
	disk := vfs.NewCrashableMem()
	var crashes []*vfs.MemFS
	create(t, Options{FS: crashingAtEachStep(disk, &crashes), Path: "/var/data", WALDir: "/wal"})
	crashes = append(crashes, disk.CrashClone(vfs.CrashCloneCfg{}))
	for i, crashed := range crashes {
		d := open(t, Options{FS: crashed, Path: "/var/data", WALDir: "/wal"})
		names, err := List(crashed, d.StatePath())
		check(t, err)
		if _, whole := d.Identity(); whole != (len(names) == 1) || (i == len(crashes)-1 && !whole) {
			t.Errorf("crash %d: whole = %v, state holds %v", i, whole, names)
		}
	}
}

func TestAPowerCutDuringARaiseLeavesItWholeAtEitherFormat(t *testing.T) {
	disk := vfs.NewCrashableMem()
	create(t, Options{FS: disk, Path: "/data"})
	var crashes []*vfs.MemFS
	d := open(t, Options{FS: crashingAtEachStep(disk, &crashes), Path: "/data"})
	check(t, d.RaiseFormat(wire.Format2))
	check(t, d.RaiseFormat(wire.Format1))
	if got := open(t, Options{FS: disk.CrashClone(vfs.CrashCloneCfg{}), Path: "/data"}).Format(); got != wire.Format2 {
		t.Errorf("after the raise, the format is %d", got)
	}
	for i, crashed := range crashes {
		d := open(t, Options{FS: crashed, Path: "/data"})
		check(t, d.RaiseFormat(wire.Format2))
		check(t, d.Close())
		d = open(t, Options{FS: crashed, Path: "/data"})
		if id, _ := d.Identity(); id != someone || d.Format() != wire.Format2 {
			t.Errorf("crash %d: identity %v, format %d", i, id, d.Format())
		}
	}
}

// crashingAtEachStep gathers what a power cut would leave before each operation.
func crashingAtEachStep(disk *vfs.MemFS, crashes *[]*vfs.MemFS) vfs.FS {
	return errorfs.Wrap(disk, errorfs.InjectorFunc(func(errorfs.Op) error {
		for _, kept := range []int{0, 100} {
			*crashes = append(*crashes, disk.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: kept, RNG: rand.New(rand.NewPCG(1, 2))}))
		}
		return nil
	}))
}
