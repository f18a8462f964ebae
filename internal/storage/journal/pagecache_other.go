//go:build !linux

package journal

import "github.com/cockroachdb/pebble/v2/vfs"

func dropCachedPages(vfs.File, int64) {}
