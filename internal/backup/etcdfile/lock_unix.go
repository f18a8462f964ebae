//go:build unix

package etcdfile

import (
	"errors"

	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/sys/unix"
)

// lockShared takes, until the file closes, the lock that a running etcd holds
// exclusively on its database.
func lockShared(file vfs.File) error {
	if file.Fd() == vfs.InvalidFd { // No other process shares a file in memory.
		return nil
	}
	err := unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return ErrRunning
	}
	return err
}
