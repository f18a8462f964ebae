// Command tenure-bench measures Tenure beside etcd, and prints Markdown tables.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/tools/bench"
)

// A command holds the flags.
type command struct {
	options bench.Options
	servers []string
	chart   string
}

func main() {
	// The generator shares the cores with what it measures, so it spends memory
	// to save collections. Pages of the ballast are never touched.
	debug.SetGCPercent(400)
	ballast := make([]byte, 32<<20)

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newCommand().ExecuteContext(ctx)
	stop()
	runtime.KeepAlive(ballast)
	if err != nil {
		os.Exit(1)
	}
}

func newCommand() *cobra.Command {
	var c command
	cmd := &cobra.Command{
		Use:  "tenure-bench [SCENARIO|GROUP|all]...",
		Long: "Measure Tenure beside etcd, on new clusters with default settings. With no argument, run the workloads.\n" + scenarioList(),
		Example: `  go run ./cmd/tenure-bench --chart docs/performance.svg
  go run ./cmd/tenure-bench put get --servers tenure --members 3 --rounds 1 --profile /tmp/profiles
  go run ./cmd/tenure-bench put --servers new=./tenure,old=/usr/bin/tenure`,
		SilenceUsage: true,
		RunE:         c.run,
	}
	f := cmd.Flags()
	o := &c.options
	f.StringSliceVar(&c.servers, "servers", []string{"tenure", "etcd"}, "servers as NAME=PATH; a bare tenure or etcd is built from this checkout")
	f.IntSliceVar(&o.Members, "members", nil, "sizes of cluster (default 1,3 for workloads)")
	f.IntVar(&o.Rounds, "rounds", 0, "runs of each scenario on each server (default 3 for workloads and failover, else 1)")
	f.DurationVar(&o.Duration, "duration", 0, "time that each run measures (default 20s for put, txn and lock, and 5s for other workloads)")
	f.Float64Var(&o.Scale, "scale", 1, "factor on the numbers of keys, leases and snapshots")
	f.StringArrayVar(&o.Flags, "server-flag", nil, "flag for every member; may be repeated")
	f.StringVar(&o.Dir, "dir", "", "directory on the disk to measure (default the temporary directory)")
	f.StringVar(&o.ProfileDir, "profile", "", "directory for each member's CPU profile in each workload")
	f.StringVar(&o.KubeAPIServer, "kube-apiserver", "kube-apiserver", "program for the scenario kube")
	f.StringVar(&c.chart, "chart", "", "file for an SVG chart of the workloads' ratios")
	return cmd
}

func scenarioList() (list string) {
	group := ""
	for _, s := range bench.Scenarios() {
		if s.Group != group {
			group = s.Group
			list += "\n" + group + ":\n"
		}
		list += fmt.Sprintf("  %-17s %s\n", s.Name, s.About)
	}
	return list
}

func (c *command) check() error {
	switch o := c.options; {
	case runtime.GOOS != "linux":
		return errors.New("reading the servers' CPU and memory needs Linux")
	case o.Rounds < 0 || o.Duration < 0:
		return errors.New("--rounds and --duration cannot be negative")
	case !(o.Scale > 0 && o.Scale <= 50):
		return errors.New("--scale must be above 0 and at most 50")
	case slices.ContainsFunc(o.Members, func(n int) bool { return n < 1 || n > 9 }):
		return errors.New("--members takes sizes from 1 to 9")
	case len(c.servers) == 0 || (len(c.servers) == 1 && c.chart != ""):
		return errors.New("--servers needs at least one server, and two for --chart")
	}
	return nil
}

func (c *command) run(cmd *cobra.Command, names []string) error {
	if len(names) == 0 {
		names = []string{bench.Workloads}
	}
	scenarios, err := bench.Select(names)
	if err := errors.Join(err, c.check()); err != nil {
		return err
	}
	builds, err := os.MkdirTemp("", "tenure-bench-servers-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(builds)
	c.options.Progress = cmd.ErrOrStderr()
	for _, spec := range c.servers {
		server, err := findServer(cmd.Context(), spec, builds, c.options.Progress)
		if err != nil {
			return err
		}
		c.options.Servers = append(c.options.Servers, server)
	}

	report, err := bench.Run(cmd.Context(), scenarios, c.options)
	fmt.Fprint(cmd.OutOrStdout(), report.Markdown())
	if c.chart == "" {
		return err
	}
	svg, chartErr := report.Chart()
	if chartErr == nil {
		chartErr = os.WriteFile(c.chart, svg, 0o644)
	}
	return errors.Join(err, chartErr)
}
