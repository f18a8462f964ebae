package journal

import (
	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/sys/unix"
)

// dropCachedPages has the kernel forget what it holds of a file from an offset on.
// Linux caches a large write in large folios, and then dirties, locks and counts a
// whole folio for each small record that is written over it.
func dropCachedPages(file vfs.File, offset int64) {
	if fd := file.Fd(); fd != vfs.InvalidFd {
		_ = unix.Fadvise(int(fd), offset, 0, unix.FADV_DONTNEED) // It is only advice.
	}
}
