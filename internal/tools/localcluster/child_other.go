//go:build !linux

package localcluster

import "syscall"

// dieWithParent can ask for nothing, since only Linux has a parent-death signal.
func dieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{} }
