//go:build unix

package target

import (
	"os"
	"syscall"
)

// giveToOwner hands what root has made to the owner of the target. Otherwise
// one `sudo tenure backup verify` would leave a folder that the runner cannot list.
func (d *directory) giveToOwner(path string) {
	var root syscall.Stat_t
	if os.Geteuid() == 0 && syscall.Stat(d.root, &root) == nil {
		_ = os.Lchown(path, int(root.Uid), int(root.Gid)) // Some shares have no owners to change.
	}
}
