package main

import (
	"fmt"
	"io"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/archive"
)

func newBackupVerifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify TARGET",
		Short: "Rebuild a backup, and compare it with the hashes that the source gave",
		Long: `Rebuild a backup, and compare it with the hashes that the source gave.

It reads every base and its segments, and needs no cluster. Retention keeps the
last base that it found good. It exits with status 1 if anything is wrong.`,
		Example: "  tenure backup verify s3://backups/prod --identity backup.key",
		Args:    oneTarget,
	}
	flags := addArchiveFlags(cmd)
	flags.addReaderFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		reader, err := flags.reader(cmd, args[0])
		if err != nil {
			return err
		}
		verdict, err := reader.Verify(cmd.Context())
		if err != nil {
			return err
		}
		printWarnings(cmd, verdict.Warnings)
		if err := flags.print(cmd, verdict, func(w io.Writer) { writeBackupVerdict(w, verdict) }); err != nil {
			return err
		}
		if len(verdict.Problems) > 0 {
			return fmt.Errorf("%s has %s", reader.Target, english.Plural(len(verdict.Problems), "problem", ""))
		}
		return nil
	}
	return cmd
}

func writeBackupVerdict(w io.Writer, verdict *archive.Verdict) {
	for _, base := range verdict.Bases {
		if base.Good {
			fmt.Fprintf(w, "good: %s to %s, matching %s\n", base.From, base.To, english.Plural(base.Hashes, "hash", "hashes"))
		} else {
			fmt.Fprintf(w, "BAD: the base at %s, or its segments\n", base.From)
		}
	}
	for _, problem := range verdict.Problems {
		fmt.Fprintln(w, "problem:", problem)
	}
}
