package datadir

import (
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/storage/journal"
	"github.com/tenure-db/tenure/internal/storage/placeholder"
)

func (d *Dir) makePlaceholders() {
	// On opening, Pebble removes the tables that its manifest does not list.
	d.stateFS = placeholder.New(d.fs, d.StatePath(), ".sst")
	d.logFS = placeholder.New(d.fs, d.LogPath(), journal.PlaceholderSuffixes()...)
}

// StateFS returns the file system for a running member's state. Through it and
// LogFS, the directory can be copied while files come and go.
func (d *Dir) StateFS() vfs.FS { return d.stateFS }

// LogFS returns the file system for a running member's log.
func (d *Dir) LogFS() vfs.FS { return d.logFS }

// Placeholders returns the number of empty files that keep the names of removed ones.
func (d *Dir) Placeholders() int { return d.stateFS.Len() + d.logFS.Len() }
