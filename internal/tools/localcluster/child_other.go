//go:build !linux

package localcluster

import "syscall"

// childAttributes keeps the terminal's Ctrl-C from a member, so that its owner
// can take last measurements.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true}
}
