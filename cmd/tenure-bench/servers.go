package main

import (
	"context"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/tenure-db/tenure/internal/tools/bench"
)

// sources says how to build each server: in which of the checkout's modules,
// and from which package.
var sources = map[string]struct{ module, pkg string }{
	"tenure": {".", "./cmd/tenure"},
	"etcd":   {"tools", "go.etcd.io/etcd/server/v3"},
}

// A name goes into file names and tables as it is.
var validName = regexp.MustCompile(`^[\w.-]+$`)

// findServer resolves NAME=PATH, or builds a server known by name into dir.
func findServer(ctx context.Context, spec, dir string, progress io.Writer) (bench.Server, error) {
	name, path, hasPath := strings.Cut(spec, "=")
	source, known := sources[name]
	if !validName.MatchString(name) || (!hasPath && !known) {
		return bench.Server{}, fmt.Errorf("--servers: want tenure, etcd or NAME=PATH, with letters and digits in NAME; got %q", spec)
	}
	if hasPath {
		path, err := exec.LookPath(path)
		return bench.Server{Name: name, Binary: path}, err
	}

	goMod, err := exec.CommandContext(ctx, "go", "env", "GOMOD").Output()
	if err != nil {
		return bench.Server{}, fmt.Errorf("building %s needs Go: %w", name, err)
	}
	fmt.Fprintln(progress, "building", name)
	path = filepath.Join(dir, name)
	build := exec.CommandContext(ctx, "go", "build", "-o", path, source.pkg)
	build.Dir = filepath.Join(filepath.Dir(string(goMod)), source.module)
	build.Stderr = progress
	if err := build.Run(); err != nil {
		return bench.Server{}, fmt.Errorf("building %s, which works only inside Tenure's checkout: %w", name, err)
	}
	return bench.Server{Name: name, Binary: path}, nil
}
