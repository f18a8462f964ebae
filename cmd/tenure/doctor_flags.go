package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// etcdctlFlags are the flags and variables that doctor and soak share with etcdctl.
type etcdctlFlags struct {
	set       *pflag.FlagSet
	endpoints []string
	httpURLs  []string
	spec      clientv3.ConfigSpec
	format    string
}

func addEtcdctlFlags(cmd *cobra.Command, defaultEndpoints ...string) *etcdctlFlags {
	e := &etcdctlFlags{
		set:  pflag.NewFlagSet("etcdctl", pflag.ContinueOnError),
		spec: clientv3.ConfigSpec{Secure: &clientv3.SecureConfig{}, Auth: &clientv3.AuthConfig{}},
	}
	f := e.set
	f.StringSliceVar(&e.endpoints, "endpoints", defaultEndpoints, "The members' client URLs")
	f.StringVar(&e.spec.Secure.Cacert, "cacert", "", "Trust servers signed by this CA")
	f.StringVar(&e.spec.Secure.Cert, "cert", "", "Present this client certificate")
	f.StringVar(&e.spec.Secure.Key, "key", "", "The client certificate's key")
	f.BoolVar(&e.spec.Secure.InsecureSkipVerify, "insecure-skip-tls-verify", false, "Trust any server")
	f.BoolVar(&e.spec.Secure.InsecureTransport, "insecure-transport", true, "Reach host:port endpoints without TLS, unless a certificate is given")
	f.StringVar(&e.spec.Auth.Username, "user", "", "Log in as NAME, or NAME:PASSWORD")
	f.StringVar(&e.spec.Auth.Password, "password", "", "The user's password")
	f.StringVar(&e.spec.Auth.Token, "auth-jwt-token", "", "Use this token instead of logging in")
	f.DurationVar(&e.spec.DialTimeout, "dial-timeout", 2*time.Second, "How long to try to connect and log in")
	f.DurationVar(&e.spec.RequestTimeout, "command-timeout", 5*time.Second, "How long to wait for each request")
	f.StringVarP(&e.format, "write-out", "w", "simple", "Output format: simple or json")
	cmd.Flags().AddFlagSet(f)
	cmd.Flags().StringSliceVar(&e.httpURLs, "metrics-urls", nil, "Where each endpoint serves /metrics and pprof, if not on its client URL")
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return couldNotMeasure(err) })
	return e
}

// resolve fills in from ETCDCTL_* variables what the flags left out, and checks the result.
func (e *etcdctlFlags) resolve() (err error) {
	e.set.VisitAll(func(f *pflag.Flag) {
		name := "ETCDCTL_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := os.Getenv(name); value != "" && !f.Changed && f.Value.Set(value) != nil {
			err = fmt.Errorf("%s is not a valid %s", name, f.Value.Type())
		}
	})
	switch {
	case err != nil:
		return err
	case e.format != "simple" && e.format != "table" && e.format != "json":
		return fmt.Errorf("unknown output format %q: choose simple or json", e.format)
	case e.spec.RequestTimeout <= 0 || e.spec.DialTimeout <= 0:
		return errors.New("--command-timeout and --dial-timeout must be positive")
	case e.set.Changed("endpoints") && len(e.endpoints) == 0:
		return errors.New("--endpoints is empty")
	}
	return nil
}

// cluster returns the members named by the flags, and how to reach them.
func (e *etcdctlFlags) cluster() ([]probe.Target, probe.Access, error) {
	if len(e.httpURLs) > 0 && len(e.httpURLs) != len(e.endpoints) {
		return nil, probe.Access{}, fmt.Errorf("--metrics-urls names %d members and --endpoints %d: give one for each, in the same order", len(e.httpURLs), len(e.endpoints))
	}
	targets := make([]probe.Target, len(e.endpoints))
	for i, endpoint := range e.endpoints {
		if targets[i].Endpoint = strings.TrimSpace(endpoint); targets[i].Endpoint == "" {
			return nil, probe.Access{}, errors.New("--endpoints has an empty entry")
		}
		if len(e.httpURLs) > 0 {
			targets[i].HTTP = strings.TrimSuffix(strings.TrimSpace(e.httpURLs[i]), "/metrics")
		}
	}
	auth := e.spec.Auth
	if auth.Password == "" {
		auth.Username, auth.Password, _ = strings.Cut(auth.Username, ":")
	}
	if (auth.Username == "") != (auth.Password == "") {
		return nil, probe.Access{}, errors.New("--user needs a password, and the reverse: use NAME:PASSWORD, --password or ETCDCTL_PASSWORD")
	}
	client, err := clientv3.NewClientConfig(&e.spec, zap.NewNop())
	if err != nil {
		return nil, probe.Access{}, fmt.Errorf("TLS settings: %w", err)
	}
	return targets, probe.Access{Client: *client, Timeout: e.spec.RequestTimeout}, nil
}

// conclude prints a report, and returns what gives its verdict's exit status.
func (e *etcdctlFlags) conclude(out io.Writer, report interface{ WriteText(io.Writer) error }, v probe.Verdict) error {
	var err error
	if e.format == "json" {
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
