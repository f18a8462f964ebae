package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/tools/doctor"
)

type doctorCommand struct {
	flags   *diagnosisFlags
	options doctor.Options
}

func newDoctorCommand() *cobra.Command {
	d := &doctorCommand{}
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Examine a running cluster of Tenure or of etcd",
		Long: `Examine a running cluster of Tenure or of etcd, and say what is wrong.

It only reads, takes seconds, and prints no values. Flags that etcdctl has can
be given as its variables: ETCDCTL_ENDPOINTS, ETCDCTL_PASSWORD and so on.

Exit status: 0 healthy, 1 a finding, 2 something could not be measured.`,
		Example: `  tenure doctor --cluster
  tenure doctor --endpoints https://a:2379,https://b:2379,https://c:2379 --cacert ca.crt --cert client.crt --key client.key -w json`,
		Args: cobra.ArbitraryArgs,
		RunE: d.run,
	}
	d.flags = addDiagnosisFlags(cmd, defaultEndpoint)
	f := cmd.Flags()
	f.BoolVar(&d.options.Discover, "cluster", false, "Also examine the other members in the member list")
	f.BoolVar(&d.options.SkipHash, "skip-hash", false, "Do not compare hashes, for which each member reads all its data")
	f.IntVar(&d.options.PrefixDepth, "prefix-depth", 2, "How many path segments make a prefix")
	return cmd
}

func (d *doctorCommand) run(cmd *cobra.Command, args []string) error {
	if err := d.complete(args); err != nil {
		return couldNotMeasure(err)
	}
	report, err := doctor.Examine(cmd.Context(), d.options)
	if err != nil {
		return couldNotMeasure(err)
	}
	return d.flags.conclude(cmd.OutOrStdout(), report, report.Verdict)
}

func (d *doctorCommand) complete(args []string) (err error) {
	if len(args) > 0 {
		return fmt.Errorf("unexpected argument %q: name members with --endpoints", args[0])
	}
	if d.options.PrefixDepth < 1 {
		return errors.New("--prefix-depth must be at least 1")
	}
	if err := d.flags.resolve(); err != nil {
		return err
	}
	d.options.Targets, d.options.Access, err = d.flags.cluster()
	return err
}
