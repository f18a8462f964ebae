//go:build !linux

package network

import (
	"fmt"
	"os/exec"
	"strings"
	"syscall"
)

// shrinkBuffers leaves the system's own sizes, since only Linux grows them to many megabytes.
func shrinkBuffers(_, _ string, _ syscall.RawConn) error { return nil }

// dialedBy returns a test of whether a process holds the loopback connection from one port to another.
func dialedBy(from, to int) func(pid int) bool {
	return func(pid int) bool {
		out, _ := exec.Command("lsof", "-nP", "-a", "-iTCP", "-p", fmt.Sprint(pid)).Output()
		return strings.Contains(string(out), fmt.Sprintf(":%d->127.0.0.1:%d ", from, to))
	}
}
