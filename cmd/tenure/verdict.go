package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// diagnosisFlags are the flags that doctor and soak share.
type diagnosisFlags struct {
	*connectionFlags
	httpURLs []string
	format   string
}

func addDiagnosisFlags(cmd *cobra.Command, defaultEndpoints ...string) *diagnosisFlags {
	defaults := clientv3.ConfigSpec{Endpoints: defaultEndpoints, DialTimeout: 2 * time.Second, RequestTimeout: 5 * time.Second}
	d := &diagnosisFlags{connectionFlags: addConnectionFlags(cmd, defaults, "How long to wait for each request")}
	// This is etcdctl's flag too, so it has a variable.
	d.set.StringVarP(&d.format, "write-out", "w", "simple", "Output format: simple or json")
	cmd.Flags().AddFlagSet(d.set)
	cmd.Flags().StringSliceVar(&d.httpURLs, "metrics-urls", nil, "Where each endpoint serves /metrics and pprof, if not on its client URL")
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return couldNotMeasure(err) })
	return d
}

// resolve reads the variables, and checks the result.
func (d *diagnosisFlags) resolve() error {
	switch err := d.readVariables(); {
	case err != nil:
		return err
	case d.format != "simple" && d.format != "table" && d.format != "json":
		return fmt.Errorf("unknown output format %q: choose simple or json", d.format)
	case d.spec.RequestTimeout <= 0 || d.spec.DialTimeout <= 0:
		return errors.New("--command-timeout and --dial-timeout must be positive")
	case d.set.Changed("endpoints") && len(d.spec.Endpoints) == 0:
		return errors.New("--endpoints is empty")
	}
	return nil
}

// cluster returns the members named by the flags, and how to reach them.
func (d *diagnosisFlags) cluster() ([]probe.Target, probe.Access, error) {
	if n := len(d.spec.Endpoints); len(d.httpURLs) > 0 && len(d.httpURLs) != n {
		return nil, probe.Access{}, fmt.Errorf("--metrics-urls names %d members and --endpoints %d: give one for each, in the same order", len(d.httpURLs), n)
	}
	client, err := d.clientConfig()
	if err != nil {
		return nil, probe.Access{}, err
	}
	targets := make([]probe.Target, len(client.Endpoints))
	for i, endpoint := range client.Endpoints {
		targets[i].Endpoint = endpoint
		if len(d.httpURLs) > 0 {
			targets[i].HTTP = strings.TrimSuffix(strings.TrimSpace(d.httpURLs[i]), "/metrics")
		}
	}
	return targets, probe.Access{Client: *client, Timeout: d.spec.RequestTimeout}, nil
}

// conclude prints a report, and returns what gives its verdict's exit status.
func (d *diagnosisFlags) conclude(out io.Writer, report interface{ WriteText(io.Writer) error }, v probe.Verdict) error {
	var err error
	if d.format == "json" {
		err = json.NewEncoder(out).Encode(report)
	} else {
		err = report.WriteText(out)
	}
	switch {
	case err != nil:
		return couldNotMeasure(err)
	case v == probe.OK:
		return nil
	default:
		return verdictError{Verdict: v}
	}
}

// verdictError carries a verdict's exit status out of a command.
type verdictError struct {
	probe.Verdict
	text string
}

func (e verdictError) Error() string { return e.text }

// couldNotMeasure keeps a failure of the tool from looking like a finding.
func couldNotMeasure(err error) error { return verdictError{probe.NotMeasured, err.Error()} }
