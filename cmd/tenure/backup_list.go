package main

import (
	"fmt"
	"io"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/archive"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

func newBackupListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list TARGET",
		Short: "Show the spans that can be restored, and the gaps between them",
		Long: `Show the spans that can be restored, and the gaps between them.

It needs no private key, and reads little. It sees files that are missing, but
only verify looks inside them all.`,
		Args: oneTarget,
	}
	flags := addArchiveFlags(cmd)
	// A script can then give every command the same flags.
	flags.addIdentityFlag(cmd)
	cmd.Flag("identity").Usage = "Ignored: a list needs no key"
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		t, err := flags.open(args[0])
		if err != nil {
			return err
		}
		catalog, err := archive.List(cmd.Context(), t)
		if err != nil {
			return err
		}
		return flags.print(cmd, catalog, func(w io.Writer) { writeCatalog(w, catalog) })
	}
	return cmd
}

func writeCatalog(w io.Writer, catalog *archive.Catalog) {
	for _, span := range catalog.Spans {
		if span.Gap != "" {
			fmt.Fprintln(w, "gap:", probe.Printable(span.Gap))
		}
		fmt.Fprintf(w, "timeline %d: %s to %s, %s\n", span.Timeline, span.From, span.To, english.Plural(len(span.Bases), "base", ""))
	}
	if len(catalog.Spans) == 0 {
		fmt.Fprintln(w, "Nothing can be restored.")
	}
	if catalog.Pending != "" {
		fmt.Fprintln(w, "gap: the newest changes wait for a base, because", probe.Printable(catalog.Pending))
	}
	for _, problem := range catalog.Problems {
		fmt.Fprintln(w, "problem:", problem.Text)
	}
	for _, point := range catalog.Suspect {
		fmt.Fprintf(w, "problem: the base at %s, or its segments, were found damaged: verify says where\n", point)
	}
	fmt.Fprintln(w, humanize.Bytes(uint64(catalog.Bytes)), "stored")
}
