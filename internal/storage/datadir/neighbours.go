package datadir

import (
	"fmt"
	"path/filepath"
	"slices"
)

// checkNeighbours keeps a new, empty member from starting where data is at hand:
// most likely the path is wrong, or the data is unread. Other files do no harm.
func (d *Dir) checkNeighbours() error {
	if exists(d.fs, d.fs.PathJoin(d.opts.Path, RestoringName)) {
		return fmt.Errorf("%w: a restore into it has not finished; run `tenure snapshot restore` again", ErrDamaged)
	}
	member := d.fs.PathJoin(d.opts.Path, MemberName)
	if IsGuarded(d.fs, d.opts.Path) {
		return fmt.Errorf("%w: Tenure has run in it, but its files are in neither %s nor %s; put them back, or delete %s to start afresh",
			ErrDamaged, insidePath(d.fs, d.opts.Path), besidePath(d.fs, d.opts.Path), member)
	}
	found, err := HasEtcdData(d.fs, d.opts.Path)
	if err != nil {
		return err
	}
	if found {
		return fmt.Errorf("%w: it holds etcd's data in %s", ErrForeign, member)
	}
	if err := d.checkNoEtcdLog(); err != nil {
		return err
	}
	if err := d.checkNotInside(); err != nil {
		return err
	}
	return d.checkNotAbove()
}

func (d *Dir) checkNoEtcdLog() error {
	if d.opts.WALDir == "" {
		return nil
	}
	names, err := List(d.fs, d.opts.WALDir)
	if slices.ContainsFunc(names, isEtcdSegment) {
		return fmt.Errorf("%w: it is empty, but %s holds etcd's log; check --data-dir, or move that log away", ErrForeign, d.opts.WALDir)
	}
	return err
}

func (d *Dir) checkNotInside() error {
	path, err := filepath.Abs(d.opts.Path)
	if err != nil {
		return err
	}
	for path != filepath.Dir(path) {
		path = filepath.Dir(path)
		if d.isDataDir(path) {
			return fmt.Errorf("%w: it is empty, and inside %[2]s, which holds a member's data. "+
				"Use --data-dir %[2]s to serve that data, or a directory outside it for a new member", ErrForeign, path)
		}
	}
	return nil
}

func (d *Dir) checkNotAbove() error {
	etcds, _ := holdsEtcdFiles(d.fs, d.opts.Path) // The listing below reports a failure.
	if etcds || d.holdsIdentity(d.opts.Path) {
		return fmt.Errorf("%w: it holds files that belong in %s/ or %s/ of a data directory; check --data-dir", ErrForeign, MemberName, OwnName)
	}
	names, err := List(d.fs, d.opts.Path)
	for _, name := range names {
		if path := d.fs.PathJoin(d.opts.Path, name); d.isDataDir(path) && !d.isRenamedMember(path) {
			return fmt.Errorf("%w: it is empty, and directly above %[2]s, which holds a member's data. "+
				"Use --data-dir %[2]s to serve that data, or move it away to start a new member here", ErrForeign, path)
		}
	}
	return err
}

// isRenamedMember recognises `mv member member.bak`, the careful operator's `rm -rf member`.
func (d *Dir) isRenamedMember(path string) bool {
	return exists(d.fs, d.fs.PathJoin(path, "wal", GuardName))
}

// isDataDir asks for more proof than HasData, since it judges directories that
// nobody has called data directories. What it cannot read, it takes for none.
func (d *Dir) isDataDir(path string) bool {
	etcds, _ := HasEtcdData(d.fs, path)
	return etcds || d.holdsIdentity(Find(d.fs, path))
}

func (d *Dir) holdsIdentity(own string) bool {
	return exists(d.fs, d.fs.PathJoin(own, identityFile)) && exists(d.fs, d.fs.PathJoin(own, stateName))
}
