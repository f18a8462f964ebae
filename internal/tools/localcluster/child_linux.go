package localcluster

import "syscall"

// dieWithParent keeps an owner that is killed or times out from leaving servers behind.
func dieWithParent() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
