// Package layers_test keeps the shape of the code: which package may import which.
package layers_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/tenure-db/tenure/"

// layers lists the packages from the top down, less "internal/". The public
// package tenure is ".". A package may import only from rows below its own.
var layers = [][]string{
	{".", "tenuretest", "cmd/tenure", "cmd/tenure-bench", "testing/sim"},
	{"tools/ui"},
	{"server", "tools/soak", "tools/doctor", "tools/bench"},
	{"api", "server/gateway", "server/join", "server/pod"},
	{"api/lock"},
	{"api/backend", "api/reply", "api/accounts"},
	{"move/mover"},
	{"move", "archive", "rewind"},
	{"feed", "archive/target", "backup/takeover"},
	{"backup"},
	{"node", "backup/etcdfile"},
	{"node/replica", "state/watch", "audit"},
	{"state", "node/peer"},
	{"state/mvcc", "state/lease", "state/auth", "state/member", "storage/raftlog", "storage/pebblestore", "storage/datadir"},
	{"testing/testbed", "tools/load", "tools/top", "tools/inspect", "storage/store/storetest", "storage/journal", "storage/placeholder", "server/logging", "server/tlsconf", "server/tracing"},
	{"storage/store", "wire", "server/config", "api/lockpb", "tools/probe", "tools/localcluster"},
	{"share", "state/cowtree", "testing/history", "api/lockpb/gen", "api/adminpb", "tools/network", "wire/peerpb", "address", "connqueue", "version", "wake"},
}

// A ban keeps an import, and all beneath it, out of some packages. No ban covers
// api/lockpb and api/adminpb, which only describe public calls.
type ban struct {
	from    []string // nil means every package
	imports []string
	reason  string
}

var bans = []ban{
	{nil, []string{"go.etcd.io/etcd/server"}, "etcd is the reference for tests, and runs only as a separate process"},
	{nil, []string{"C"}, "the binary is static"},
	{nil, []string{"testing/testbed", "storage/store/storetest"}, "it is for tests"},
	{
		[]string{"state", "state/mvcc", "state/lease", "state/member"},
		[]string{"math/rand", "crypto/rand", "os"},
		"applying an entry must give the same result on every member",
	},
	{
		[]string{"tools/soak", "tools/doctor", "tools/bench", "tools/inspect", "tools/top", "tools/ui"},
		[]string{"api", "node", "state", "state/mvcc", "state/lease", "storage/store", "wire"},
		"the tools use only the public API, so that they work on etcd too",
	},
}

func row(pkg string) int {
	return slices.IndexFunc(layers, func(names []string) bool { return slices.Contains(names, pkg) })
}

func shortName(importPath string) string {
	if importPath+"/" == module {
		return "."
	}
	return strings.TrimPrefix(strings.TrimPrefix(importPath, module), "internal/")
}

// productImports returns what each package imports, leaving out its tests. The
// project's own packages are named as in layers.
func productImports(t *testing.T) map[string][]string {
	root := os.DirFS("../..")
	files := map[string][]string{}
	tops, _ := fs.Glob(root, "*.go")
	for _, top := range append(tops, "tenuretest", "cmd", "internal") {
		err := fs.WalkDir(root, top, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
				return err
			}
			file, err := parser.ParseFile(token.NewFileSet(), "../../"+name, nil, parser.ImportsOnly)
			if err != nil {
				return err
			}
			pkg := strings.TrimPrefix(path.Dir(name), "internal/")
			imports := files[pkg]
			for _, spec := range file.Imports {
				imports = append(imports, shortName(strings.Trim(spec.Path.Value, `"`)))
			}
			slices.Sort(imports)
			files[pkg] = slices.Compact(imports)
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return files
}

func TestPackagesImportOnlyLowerLayers(t *testing.T) {
	for pkg, imports := range productImports(t) {
		if row(pkg) < 0 {
			t.Errorf("%s is in no layer: add it to the table", pkg)
		}
		for _, imported := range imports {
			if below := row(imported); below >= 0 && below <= row(pkg) {
				t.Errorf("%s imports %s, which is not in a lower layer", pkg, imported)
			}
		}
	}
}

// A program that embeds a member keeps its process to itself.
func TestOnlyCommandsTouchTheProcess(t *testing.T) {
	processWide := []string{
		"os/signal", "net/http/pprof", "expvar", "golang.org/x/net/trace", "google.golang.org/grpc/grpclog",
		"github.com/coreos/go-systemd/v22/daemon", "github.com/KimMachineGun/automemlimit/memlimit",
	}
	graph := productImports(t)
	embedded := []string{".", "tenuretest"}
	for i := 0; i < len(embedded); i++ {
		pkg := embedded[i]
		for _, imported := range graph[pkg] {
			if slices.Contains(processWide, imported) {
				t.Errorf("%s is linked into other programs, so it must not import %s", pkg, imported)
			}
			if row(imported) >= 0 && !slices.Contains(embedded, imported) {
				embedded = append(embedded, imported)
			}
		}
	}
	if !slices.Contains(embedded, "node") {
		t.Errorf("the walk found only %q", embedded)
	}
}

func TestBannedImportsStayOut(t *testing.T) {
	for pkg, imports := range productImports(t) {
		for _, b := range bans {
			if b.from != nil && !slices.Contains(b.from, pkg) {
				continue
			}
			for _, imported := range imports {
				if slices.ContainsFunc(b.imports, func(banned string) bool { return strings.HasPrefix(imported+"/", banned+"/") }) && imported != "api/lockpb" && imported != "api/adminpb" {
					t.Errorf("%s must not import %s: %s", pkg, imported, b.reason)
				}
			}
		}
	}
}

// Code that reads no clock cannot be misled by a step of the wall clock. All
// that these packages know of time is the monotonic reading that node passes in.
func TestCoreReadsNoClockAndStartsNoGoroutine(t *testing.T) {
	forbidden := regexp.MustCompile(`(?m)\btime\.(Now|Since|Until|After|Sleep|Tick|New)|^\s*go |\.Go\(`)
	for _, pkg := range []string{"move", "node/replica", "storage/raftlog", "state", "state/mvcc", "state/lease", "state/member", "state/watch"} {
		names, _ := filepath.Glob("../../internal/" + pkg + "/*.go")
		if len(names) == 0 {
			t.Errorf("there is no package %s", pkg)
		}
		for _, name := range names {
			source, err := os.ReadFile(name)
			if found := forbidden.Find(source); err != nil || found != nil && !strings.HasSuffix(name, "_test.go") {
				t.Errorf("%s: %q, %v", name, found, err)
			}
		}
	}
}

// With no requirement in go.mod, neither a test nor a dependency can import it.
func TestModuleDoesNotRequireEtcdsServer(t *testing.T) {
	mod, err := os.ReadFile("../../go.mod")
	if err != nil {
		t.Fatal(err)
	}
	if strings.Contains(string(mod), "go.etcd.io/etcd/server") {
		t.Error("go.mod requires etcd's server; it belongs in tools/go.mod")
	}
}
