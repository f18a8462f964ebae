package main

import (
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/backup"
)

func newSnapshotCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "snapshot",
		Short: "Save, check and restore snapshots, of Tenure or of etcd",
		// Without these, a mistyped verb in a backup job would print help and succeed.
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newSnapshotSaveCommand(), newSnapshotStatusCommand(), newSnapshotRestoreCommand())
	return cmd
}

func oneSnapshotFile(cmd *cobra.Command, args []string) error {
	if len(args) != 1 || args[0] == "" {
		return fmt.Errorf("%s takes one argument, the snapshot file's path", cmd.CommandPath())
	}
	return nil
}

// snapshotProgress prints whole lines, which suit a job's log as well as a terminal.
func snapshotProgress(cmd *cobra.Command) backup.Progress {
	return backup.Progress(func(step string, done, total int64) {
		cmd.PrintErrf("%s: %s of %s\n", step, humanize.Bytes(uint64(done)), humanize.Bytes(uint64(total)))
	}).Every(time.Second)
}
