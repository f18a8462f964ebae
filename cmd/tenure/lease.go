package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/tools/inspect"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

const inspectionHelp = `

It only reads. With auth on, it needs the root role. Flags that etcdctl has can
be given as its variables: ETCDCTL_ENDPOINTS, ETCDCTL_PASSWORD and so on.`

func newLeaseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "lease",
		Short: "Show who holds each lease, and what became of one that is gone",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newLeaseListCommand(), newLeaseInspectCommand())
	return cmd
}

func newLeaseListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the leases, with who granted each and how it is being renewed",
		Long:  "List the leases, with who granted each and how it is being renewed." + inspectionHelp,
		Example: `  tenure lease list
  tenure lease list --ended --limit 20`,
		Args: cobra.NoArgs,
	}
	flags := addInspectionFlags(cmd)
	ended := cmd.Flags().Bool("ended", false, "List the leases that ended recently, latest first")
	limit := cmd.Flags().Uint32("limit", 1000, "The most leases to list, or 0 for all")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return flags.show(cmd, func(ctx context.Context, s inspect.Source) (inspection, error) {
			return s.Leases(ctx, inspect.LeaseQuery{Ended: *ended, Limit: limitOrAll(*limit)})
		})
	}
	return cmd
}

func newLeaseInspectCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "inspect ID",
		Short: "Tell the story of one lease, live or recently ended",
		Long: `Tell the story of one lease: who granted it, its keys, its last renewal, and how
close it has come to expiring. For one that ended recently, tell whether it
expired or was revoked, when, by whom, and which keys went with it.

The ID is in hexadecimal, as etcdctl prints it.` + inspectionHelp + `

Exit status: 0 found, 1 no such lease is known, 2 the cluster could not be asked.`,
		Example: "  tenure lease inspect 694d77aa9e38260f",
	}
	flags := addInspectionFlags(cmd)
	keys := cmd.Flags().Uint32("keys", 100, "The most keys to list, or 0 for all")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 {
			return couldNotMeasure(errors.New("lease inspect takes one lease ID; `tenure lease list` shows them"))
		}
		id, err := inspect.ParseID(args[0])
		if err != nil {
			return couldNotMeasure(err)
		}
		var report *inspect.LeaseReport
		err = flags.show(cmd, func(ctx context.Context, s inspect.Source) (_ inspection, err error) {
			report, err = s.Lease(ctx, id, limitOrAll(*keys))
			return report, err
		})
		if err == nil && report.Lease == nil {
			return verdictError{Verdict: probe.Finding}
		}
		return err
	}
	return cmd
}

func newLocksCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "locks [PREFIX]",
		Short: "Show the holder and the waiters of each lock and election",
		Long: `Show the holder and the waiters of each lock and election whose name begins with
PREFIX: who they are, in what order, and for how long.` + inspectionHelp,
		Example: `  tenure locks
  tenure locks /elections/ --values -w json`,
	}
	flags := addInspectionFlags(cmd)
	limit := cmd.Flags().Uint32("limit", 1000, "The most locks to list, or 0 for all")
	waiters := cmd.Flags().Uint32("waiters", 100, "The most waiters to list for each lock")
	values := cmd.Flags().Bool("values", false, "Show the first KiB of each candidate's value")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) > 1 {
			return couldNotMeasure(fmt.Errorf("unexpected argument %q: locks takes one prefix", args[1]))
		}
		query := inspect.LockQuery{Limit: limitOrAll(*limit), Waiters: int64(*waiters), Values: *values}
		if len(args) == 1 {
			query.Prefix = []byte(args[0])
		}
		return flags.show(cmd, func(ctx context.Context, s inspect.Source) (inspection, error) { return s.Locks(ctx, query) })
	}
	return cmd
}

func limitOrAll(limit uint32) int64 {
	if limit == 0 {
		return inspect.All
	}
	return int64(limit)
}

// inspectionFlags are the flags of the commands that ask one member about leases.
type inspectionFlags struct{ *diagnosisFlags }

type inspection interface{ WriteText(io.Writer) error }

func addInspectionFlags(cmd *cobra.Command) inspectionFlags {
	flags := addDiagnosisFlags(cmd, defaultEndpoint)
	cmd.Flags().Lookup("metrics-urls").Hidden = true
	return inspectionFlags{flags}
}

// show connects to a member, and prints what ask learns from it.
func (f inspectionFlags) show(cmd *cobra.Command, ask func(context.Context, inspect.Source) (inspection, error)) error {
	if err := f.resolve(); err != nil {
		return couldNotMeasure(err)
	}
	targets, access, err := f.cluster()
	if err != nil {
		return couldNotMeasure(err)
	}
	source, err := inspect.Connect(cmd.Context(), targets, access)
	if err != nil {
		return couldNotMeasure(err)
	}
	defer source.Close()
	report, err := ask(cmd.Context(), source)
	if err != nil {
		return couldNotMeasure(err)
	}
	return f.conclude(cmd.OutOrStdout(), report, probe.OK)
}
