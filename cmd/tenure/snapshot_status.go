package main

import (
	"encoding/json"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/backup/etcdfile"
)

func newSnapshotStatusCommand() *cobra.Command {
	var format string
	cmd := &cobra.Command{
		Use:   "status FILE",
		Short: "Check a snapshot from end to end, and summarise it",
		Example: `  tenure snapshot status backup.db
  tenure snapshot status backup.db -w json`,
		Args: oneSnapshotFile,
		RunE: func(cmd *cobra.Command, args []string) error {
			write, ok := snapshotStatusFormats[format]
			if !ok {
				return fmt.Errorf("--write-out is %q; want table, simple, json or fields", format)
			}
			status, err := backup.Status(cmd.Context(), args[0], snapshotProgress(cmd))
			if err != nil {
				return err
			}
			return write(cmd.OutOrStdout(), status)
		},
	}
	cmd.Flags().StringVarP(&format, "write-out", "w", "table", "Output format: table, or as etcdutl prints them, simple, json or fields")
	return cmd
}

var snapshotStatusFormats = map[string]func(io.Writer, etcdfile.Status) error{
	"table": func(out io.Writer, s etcdfile.Status) error {
		table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "HASH\tREVISION\tTOTAL KEYS\tTOTAL SIZE\tVERSION")
		fmt.Fprintf(table, "%x\t%d\t%d\t%s\t%s\n", s.Hash, s.Revision, s.TotalKey, humanize.Bytes(uint64(s.TotalSize)), s.Version)
		return table.Flush()
	},
	"simple": func(out io.Writer, s etcdfile.Status) error {
		_, err := fmt.Fprintf(out, "%x, %d, %d, %s, %s\n", s.Hash, s.Revision, s.TotalKey, humanize.Bytes(uint64(s.TotalSize)), s.Version)
		return err
	},
	"json": func(out io.Writer, s etcdfile.Status) error { return json.NewEncoder(out).Encode(s) },
	"fields": func(out io.Writer, s etcdfile.Status) error {
		_, err := fmt.Fprintf(out, "\"Hash\" : %d\n\"Revision\" : %d\n\"Keys\" : %d\n\"Size\" : %d\n\"Version\" : %s\n",
			s.Hash, s.Revision, s.TotalKey, s.TotalSize, s.Version)
		return err
	},
}
