package datadir

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"slices"
)

const damageAdvice = "move the data directory away, then start this member with --join CLIENT_URLS " +
	"or, if the cluster has no other, restore a snapshot with `tenure snapshot restore`"

// inspect learns whether the directory is whole or fresh, and refuses anything
// else. It writes nothing.
func (d *Dir) inspect() error {
	text, err := ReadFile(d.fs, d.own(identityFile))
	if errors.Is(err, fs.ErrNotExist) {
		d.created = false
		return d.checkFresh()
	}
	if err != nil {
		return err
	}
	id, format, err := decodeIdentity(text)
	if err != nil {
		return err
	}
	d.identity = id
	d.format.Store(format)
	d.created = true
	return d.checkWhole()
}

func (d *Dir) checkWhole() error {
	if _, err := d.fs.Stat(d.StatePath()); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %s is missing; %s", ErrDamaged, d.StatePath(), damageAdvice)
	} else if err != nil {
		return err
	}
	owner, err := ReadFile(d.fs, d.fs.PathJoin(d.LogPath(), ownerFile))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w: its log is not at %s; check --wal-dir and that its disk is mounted. If the log is lost, --force-new-cluster does not help: %s", ErrDamaged, d.LogPath(), damageAdvice)
	case err != nil:
		return err
	case !bytes.Equal(owner, d.identity.ownerText()):
		return fmt.Errorf("%w: the log at %s belongs to another data directory; check --wal-dir", ErrDamaged, d.LogPath())
	}
	return nil
}

func (d *Dir) checkFresh() error {
	// Files that have lost their identity are damage, whatever lies beside them.
	if !d.opts.Importing && !isInUse(d.fs, d.OwnPath()) {
		if err := d.checkNeighbours(); err != nil {
			return err
		}
	}
	own, err := List(d.fs, d.OwnPath())
	if err != nil || slices.Contains(own, pendingFile) {
		return err
	}
	if slices.ContainsFunc(own, func(name string) bool { return name != lockFile }) {
		return fmt.Errorf("%w: %s has files but no %s file; %s", ErrDamaged, d.OwnPath(), identityFile, damageAdvice)
	}
	log, err := List(d.fs, d.LogPath())
	if err == nil && len(log) > 0 {
		return fmt.Errorf("%w: it is empty, but %s holds a log; check --data-dir, or remove that log", ErrDamaged, d.LogPath())
	}
	return err
}

// lockError tells a lock that is held from a lock file that cannot be made.
func lockError(err error) error {
	if pathErr := new(fs.PathError); errors.As(err, &pathErr) {
		return err
	}
	return fmt.Errorf("%w (its lock is held: %w)", ErrLocked, err)
}
