package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/tenure-db/tenure/internal/backup"
)

// snapshotSave takes the flags and variables of `etcdctl snapshot save`.
type snapshotSave struct {
	client  clientv3.Config
	tls     transport.TLSInfo
	timeout time.Duration
}

func newSnapshotSaveCommand() *cobra.Command {
	s := &snapshotSave{client: clientv3.Config{
		Logger:               zap.NewNop(),
		DialKeepAliveTime:    10 * time.Second,
		DialKeepAliveTimeout: 30 * time.Second,
	}}
	cmd := &cobra.Command{
		Use:   "save FILE",
		Short: "Download a snapshot from a member of Tenure or of etcd",
		Long: `Download a snapshot from a member of Tenure or of etcd.

FILE is replaced only by a whole, verified snapshot. As with etcdctl, each flag
can be given as a variable: ETCDCTL_ENDPOINTS, ETCDCTL_PASSWORD and so on.`,
		Example: `  tenure snapshot save backup.db
  tenure snapshot save backup.db --endpoints https://a:2379 --cacert ca.crt --cert client.crt --key client.key`,
		Args: oneSnapshotFile,
		RunE: s.run,
	}
	f := cmd.Flags()
	f.StringSliceVar(&s.client.Endpoints, "endpoints", []string{"127.0.0.1:2379"}, "The one member to ask")
	f.DurationVar(&s.client.DialTimeout, "dial-timeout", 5*time.Second, "How long to try to connect and log in")
	f.DurationVar(&s.timeout, "command-timeout", 0, "Give up on the whole command after this long (default never)")
	f.StringVar(&s.tls.TrustedCAFile, "cacert", "", "Trust servers signed by this CA")
	f.StringVar(&s.tls.CertFile, "cert", "", "Present this client certificate")
	f.StringVar(&s.tls.KeyFile, "key", "", "The client certificate's key")
	f.BoolVar(&s.tls.InsecureSkipVerify, "insecure-skip-tls-verify", false, "Trust any server")
	f.StringVar(&s.client.Username, "user", "", "Log in as NAME, or NAME:PASSWORD")
	f.StringVar(&s.client.Password, "password", "", "The user's password")
	return cmd
}

func (s *snapshotSave) run(cmd *cobra.Command, args []string) error {
	if err := s.complete(cmd.Flags()); err != nil {
		return err
	}
	ctx := cmd.Context()
	if s.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.timeout)
		defer cancel()
	}
	s.client.Context = ctx
	client, err := clientv3.New(s.client)
	if err != nil {
		return fmt.Errorf("connect to %s: %w", s.client.Endpoints[0], err)
	}
	defer func() { _ = client.Close() }() // The file is safe by then.
	size, err := backup.Save(ctx, pb.NewMaintenanceClient(client.ActiveConnection()), args[0], snapshotProgress(cmd))
	if err != nil {
		return fmt.Errorf("save a snapshot from %s: %w", s.client.Endpoints[0], err)
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "Snapshot saved at %s (%s)\n", args[0], humanize.Bytes(uint64(size)))
	return err
}

// complete fills in from the environment what the flags left out, and checks the result.
func (s *snapshotSave) complete(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(f *pflag.Flag) {
		name := "ETCDCTL_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := os.Getenv(name); value != "" && !f.Changed && f.Value.Set(value) != nil {
			err = fmt.Errorf("%s is not a valid %s", name, f.Value.Type())
		}
	})
	if err != nil {
		return err
	}
	if n := len(s.client.Endpoints); n != 1 {
		return fmt.Errorf("a snapshot comes from one member, but --endpoints names %d", n)
	}
	if s.client.Password == "" {
		s.client.Username, s.client.Password, _ = strings.Cut(s.client.Username, ":")
	}
	if (s.client.Username == "") != (s.client.Password == "") {
		return errors.New("--user and a password go together: give both or neither")
	}
	if !s.tls.Empty() || s.tls.TrustedCAFile != "" || s.tls.InsecureSkipVerify {
		s.client.TLS, err = s.tls.ClientConfig()
	}
	return err
}
