package backup

import (
	"cmp"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// Check returns what Restore would refuse before it opens the snapshot, for a
// caller that has yet to make one.
func (o RestoreOptions) Check() error {
	o.FS = cmp.Or(o.FS, vfs.Default)
	if _, _, err := o.founders(); err != nil {
		return err
	}
	return o.checkEmpty()
}
