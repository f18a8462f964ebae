package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tenure-db/tenure/internal/tools/probe"
	"github.com/tenure-db/tenure/internal/tools/soak"
)

type soakCommand struct {
	flags      *diagnosisFlags
	options    soak.Options
	reportPath string
}

func newSoakCommand() *cobra.Command {
	s := &soakCommand{}
	cmd := &cobra.Command{
		Use:   "soak [SCENARIO...]",
		Short: "Load a cluster of Tenure or of etcd, and look for leaks and drift",
		Long: `Load a cluster of Tenure or of etcd, and look for leaks and drift.

Scenarios, all by default, which takes about seven minutes:
  leases     Grant, put, get, expire: heap growth per lease
  tracing    Full sampling, with the collector healthy, slow and absent
  locks      Unique locks on 5 s leases: timeouts, and leases left behind
  snapshots  Steady writes under repeated snapshots: drift in CPU and disk
  expiry     How early or late keys go, at rest, in a burst and under faults

Without --duration or --count, a scenario on a throwaway cluster goes on while it is
inconclusive, for up to four times as long.

It starts a throwaway cluster unless --endpoints or ETCDCTL_ENDPOINTS names one.
There it keeps to its own prefix and the stated rate, cleans up, and never
compacts or injects a fault. Ctrl-C ends the run and still gives a report.

Exit status: 0 healthy, 1 a finding, 2 inconclusive or not measured.`,
		Example: `  tenure soak --report soak.html
  tenure soak leases --server /usr/bin/etcd
  tenure soak locks --endpoints a:2379,b:2379,c:2379 --duration 24h`,
		Args: cobra.ArbitraryArgs,
		RunE: s.run,
	}
	s.flags = addDiagnosisFlags(cmd)
	f := cmd.Flags()
	o := &s.options
	f.DurationVar(&o.Duration, "duration", 0, "How long each scenario runs (default under five minutes, and longer while inconclusive)")
	f.IntVar(&o.Rate, "rate", 0, "Operations a second (default 20 to 500 by scenario, and at most 80 with --endpoints)")
	f.Int64Var(&o.Count, "count", 0, "End leases, locks or snapshots after this many operations")
	f.StringVar(&o.Prefix, "prefix", "/tenure-soak/", "Where the run's keys go")
	f.StringVar(&s.reportPath, "report", "", "Write an HTML report to this file")
	f.StringVar(&o.Server, "server", "", "Start the cluster from this binary, which takes etcd's flags (default this one)")
	f.StringArrayVar(&o.ServerFlags, "server-flag", nil, "Pass this --name=value to each server; repeatable")
	f.IntVar(&o.Members, "members", 3, "How many members to start")
	f.StringVar(&o.Dir, "dir", "", "Where to keep the started cluster's data (default the temporary directory)")
	return cmd
}

func (s *soakCommand) run(cmd *cobra.Command, args []string) error {
	s.options.Scenarios = args
	s.options.Progress = cmd.ErrOrStderr()
	if err := s.complete(cmd.Flags()); err != nil {
		return couldNotMeasure(err)
	}
	debug.SetGCPercent(400) // The load shares the cores with its own cluster, and its heap is small.
	report, err := soak.Run(cmd.Context(), s.options)
	if err != nil {
		return couldNotMeasure(err)
	}
	saveErr := s.save(report)
	verdict := s.flags.conclude(cmd.OutOrStdout(), report, report.Verdict)
	if saveErr != nil {
		return verdictError{probe.Worse(report.Verdict, probe.NotMeasured), "--report: " + saveErr.Error()}
	}
	return verdict
}

func (s *soakCommand) complete(flags *pflag.FlagSet) error {
	if err := s.flags.resolve(); err != nil {
		return err
	}
	if err := s.chooseCluster(flags); err != nil {
		return err
	}
	if err := s.options.Validate(); err != nil || s.reportPath == "" {
		return err
	}
	// Learn of a bad path now, not after days, and keep an older report until then.
	f, err := os.OpenFile(s.reportPath, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return fmt.Errorf("--report: %w", err)
	}
	return f.Close()
}

// chooseCluster lets a flag about starting a cluster win over ETCDCTL_ENDPOINTS.
func (s *soakCommand) chooseCluster(flags *pflag.FlagSet) (err error) {
	o := &s.options
	own := flags.Changed("server") || flags.Changed("server-flag") || flags.Changed("members") || flags.Changed("dir")
	if own && flags.Changed("endpoints") {
		return errors.New("--endpoints names an existing cluster, so it cannot go with --server, --server-flag, --members or --dir")
	}
	if !own && len(s.flags.spec.Endpoints) > 0 {
		o.Targets, o.Access, err = s.flags.cluster()
		return err
	}
	o.Access.Timeout = s.flags.spec.RequestTimeout
	if o.Server == "" {
		o.Server, err = os.Executable()
	}
	return err
}

func (s *soakCommand) save(report *soak.Report) error {
	if s.reportPath == "" {
		return nil
	}
	var page bytes.Buffer
	if err := report.WriteHTML(&page); err != nil {
		return err
	}
	return os.WriteFile(s.reportPath, page.Bytes(), 0o644)
}
