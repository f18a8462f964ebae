package datadir

import (
	"errors"
	"time"
)

func asideSuffix(now time.Time) string {
	return ".replaced-" + now.UTC().Format("20060102T150405.000Z")
}

// SetAside renames Tenure's files so that the next Open finds the directory
// fresh, closes it, and returns where they went.
func (d *Dir) SetAside(now time.Time) (string, error) {
	suffix := asideSuffix(now)
	// A guard without the data that it speaks of would be taken for damage.
	err := d.removeGuards(GuardName)
	if err == nil {
		err = d.renameAside(d.OwnPath(), suffix)
	}
	if err == nil && d.opts.WALDir != "" {
		err = d.renameAside(d.LogPath(), suffix)
	}
	return d.OwnPath() + suffix, errors.Join(err, d.Close())
}

func (d *Dir) renameAside(path, suffix string) error {
	if err := d.fs.Rename(path, path+suffix); err != nil {
		return err
	}
	return SyncDir(d.fs, d.fs.PathDir(path))
}

// supersede sets aside the files beside member/ if member/ has Tenure's files
// too. Tenure never makes both, so someone has put a whole member/ in place, as
// the runbooks for a restore do.
func (d *Dir) supersede() error {
	old := besidePath(d.fs, d.opts.Path)
	if d.IsBeside() || HasLink(d.fs, d.opts.Path) || !d.holdsIdentity(old) {
		return nil
	}
	lock, err := d.fs.Lock(d.fs.PathJoin(old, lockFile))
	if err != nil {
		return lockError(err)
	}
	suffix := asideSuffix(time.Now())
	d.superseded = old + suffix
	return errors.Join(d.renameAside(old, suffix), lock.Close())
}

// Superseded returns where Open put older data that a new member/ replaced, or
// nothing if there was none.
func (d *Dir) Superseded() string { return d.superseded }
