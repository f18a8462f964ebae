//go:build !linux

package testbed

import (
	"fmt"
	"os/exec"
	"strings"
	"syscall"
)

func dieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{} }

// dialedBy returns a test of whether a process holds the loopback connection from one port to another.
func dialedBy(from, to int) func(pid int) bool {
	return func(pid int) bool {
		out, _ := exec.Command("lsof", "-nP", "-a", "-iTCP", "-p", fmt.Sprint(pid)).Output()
		return strings.Contains(string(out), fmt.Sprintf(":%d->127.0.0.1:%d ", from, to))
	}
}
