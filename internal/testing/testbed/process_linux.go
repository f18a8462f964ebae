package testbed

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// dieWithParent keeps a timed-out or interrupted test from leaving servers behind.
func dieWithParent() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}

// AnonymousBytes returns the resident memory of the process that no file backs.
func (p *Process) AnonymousBytes() int64 {
	p.t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	must(p.t, err)
	_, rest, _ := strings.Cut(string(status), "RssAnon:")
	var kib int64
	_, err = fmt.Sscan(rest, &kib)
	must(p.t, err)
	return kib << 10
}

// dialedBy returns a test of whether a process holds the loopback connection from
// one port to another. The table of sockets is slow to read, so it is read once.
func dialedBy(from, to int) func(pid int) bool {
	table, _ := os.ReadFile("/proc/net/tcp")
	local, remote := fmt.Sprintf(":%04X", from), fmt.Sprintf(":%04X", to)
	sockets := map[string]bool{}
	for line := range strings.Lines(string(table)) {
		const inode = 9
		if f := strings.Fields(line); len(f) > inode && strings.HasSuffix(f[1], local) && strings.HasSuffix(f[2], remote) {
			sockets["socket:["+f[inode]+"]"] = true
		}
	}
	return func(pid int) bool {
		descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
		for _, descriptor := range descriptors {
			if target, _ := os.Readlink(descriptor); sockets[target] {
				return true
			}
		}
		return false
	}
}
