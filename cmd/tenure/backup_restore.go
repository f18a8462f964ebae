package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tenure-db/tenure/internal/archive"
	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

type backupRestore struct {
	*archiveFlags
	goal   *goalFlags
	output string
	// member has the flags of `snapshot restore`, which are in memberFlags.
	member      snapshotRestore
	memberFlags *pflag.FlagSet
}

// restoredBackup is what the command prints.
type restoredBackup struct {
	*archive.Rebuilt
	Output  string `json:"output,omitempty"`
	DataDir string `json:"dataDir,omitempty"`
}

func newBackupRestoreCommand() *cobra.Command {
	b := &backupRestore{memberFlags: pflag.NewFlagSet("member", pflag.ContinueOnError)}
	cmd := &cobra.Command{
		Use:   "restore TARGET",
		Short: "Write a snapshot file or a data directory, as of any time or revision",
		Long: `Write a snapshot file or a data directory, as of any time or revision.

By default it restores the newest point. It needs no cluster. With --output it
writes a snapshot that etcd can restore too. With the flags of "tenure snapshot
restore" it writes a member's data directory.`,
		Example: `  tenure backup restore s3://backups/prod --identity backup.key --output newest.db
  tenure backup restore /var/backups/tenure --time 10m --output before.db
  tenure backup restore /var/backups/tenure --revision 81234 --data-dir /var/lib/tenure/data \
    --bump-revision 1000000000 --mark-compacted`,
		Args: oneTarget,
		RunE: b.run,
	}
	b.archiveFlags = addArchiveFlags(cmd)
	b.addReaderFlags(cmd)
	b.goal = addGoalFlags(cmd)
	cmd.Flags().StringVarP(&b.output, "output", "o", "", "The snapshot file to write, which must not exist")
	b.member.addFlags(b.memberFlags)
	cmd.Flags().AddFlagSet(b.memberFlags)
	return cmd
}

func (b *backupRestore) run(cmd *cobra.Command, args []string) error {
	goal, err := b.goal.resolve(cmd)
	if err != nil {
		return err
	}
	member, err := b.checkDestination(cmd)
	if err != nil {
		return err
	}
	reader, err := b.reader(cmd, args[0])
	if err != nil {
		return err
	}
	ctx := cmd.Context()
	rebuilt, err := reader.Rebuild(ctx, goal)
	if err != nil {
		return err
	}
	defer rebuilt.Close()
	printWarnings(cmd, rebuilt.Warnings)
	if b.output != "" {
		err = b.writeFile(ctx, rebuilt)
	} else {
		err = b.writeDataDir(ctx, rebuilt, member)
	}
	if err != nil {
		return fmt.Errorf("%s is good, but cannot be written: %w", rebuilt.Point, err)
	}
	return b.print(cmd, restoredBackup{Rebuilt: rebuilt, Output: b.output, DataDir: member.DataDir}, func(w io.Writer) {
		fmt.Fprintf(w, "Restored %s into %s, with %s and %s\n", rebuilt.Point, b.output+member.DataDir,
			english.Plural(rebuilt.Keys, "key", ""), english.Plural(rebuilt.Leases, "lease", ""))
	})
}

// checkDestination finds, before the long work, what would make it fail at its
// end. For a data directory, it returns the options.
func (b *backupRestore) checkDestination(cmd *cobra.Command) (member backup.RestoreOptions, err error) {
	var memberFlag string
	b.memberFlags.VisitAll(func(f *pflag.Flag) {
		if f.Changed {
			memberFlag = f.Name
		}
	})
	switch {
	case b.output == "" && memberFlag == "":
		return member, errors.New("give --output for a snapshot file, or --data-dir for a data directory")
	case b.output != "" && memberFlag != "":
		return member, fmt.Errorf("--%s is for a data directory, and cannot go with --output", memberFlag)
	case b.output == "":
		member, err = b.member.complete(cmd)
		if err != nil {
			return member, err
		}
		return member, member.Check()
	}
	if err := b.checkOutputIsFree(); err != nil {
		return member, err
	}
	trial, err := feed.CreateUnnamed(filepath.Dir(b.output))
	if err != nil {
		return member, fmt.Errorf("--output: %w", err)
	}
	return member, trial.Close()
}

func (b *backupRestore) checkOutputIsFree() error {
	if _, err := os.Lstat(b.output); err == nil {
		return fmt.Errorf("--output: %s exists", b.output)
	}
	return nil
}

// writeFile gives the file its name only once it is whole and durable.
func (b *backupRestore) writeFile(ctx context.Context, rebuilt *archive.Rebuilt) error {
	dir := filepath.Dir(b.output)
	return withSnapshot(ctx, rebuilt, dir, filepath.Base(b.output), func(part *os.File) error {
		if err := errors.Join(part.Sync(), b.checkOutputIsFree()); err != nil {
			return err
		}
		if err := os.Rename(part.Name(), b.output); err != nil {
			return err
		}
		return datadir.SyncDir(vfs.Default, dir)
	})
}

func (b *backupRestore) writeDataDir(ctx context.Context, rebuilt *archive.Rebuilt, member backup.RestoreOptions) error {
	return withSnapshot(ctx, rebuilt, b.workDir, "tenure-restore", func(part *os.File) error {
		member.Snapshot = part.Name()
		_, err := backup.Restore(ctx, member)
		return err
	})
}

// withSnapshot writes a snapshot to NAME.*.part in dir, for use to use, and then removes it.
func withSnapshot(ctx context.Context, rebuilt *archive.Rebuilt, dir, name string, use func(*os.File) error) error {
	part, err := os.CreateTemp(dir, name+".*.part")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(part.Name()) }() // It may have been renamed.
	err = rebuilt.WriteSnapshot(ctx, part)
	if err == nil {
		err = use(part)
	}
	return errors.Join(err, part.Close())
}
