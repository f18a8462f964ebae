//go:build !unix

package etcdfile

import (
	"errors"

	"github.com/cockroachdb/pebble/v2/vfs"
)

func lockShared(vfs.File) error {
	return errors.New("on this system Tenure cannot tell whether etcd is still running on it")
}
