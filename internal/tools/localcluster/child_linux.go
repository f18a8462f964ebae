package localcluster

import "syscall"

// childAttributes keeps the terminal's Ctrl-C from a member, so that its owner
// can take last measurements, and kills it if the owner dies without Close.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
