package main

import (
	"context"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/backup"
)

// snapshotSave takes the flags and variables of `etcdctl snapshot save`.
type snapshotSave struct{ connection *connectionFlags }

func newSnapshotSaveCommand() *cobra.Command {
	s := &snapshotSave{}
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
	s.connection = addConnectionFlags(cmd, clientv3.ConfigSpec{
		Endpoints:        []string{defaultEndpoint},
		DialTimeout:      5 * time.Second,
		KeepAliveTime:    10 * time.Second,
		KeepAliveTimeout: 30 * time.Second,
	}, "Give up on the whole command after this long (default never)")
	cmd.Flag("endpoints").Usage = "The one member to ask"
	return cmd
}

func (s *snapshotSave) run(cmd *cobra.Command, args []string) error {
	if err := s.connection.readVariables(); err != nil {
		return err
	}
	config, err := s.connection.clientConfig()
	if err != nil {
		return err
	}
	if n := len(config.Endpoints); n != 1 {
		return fmt.Errorf("a snapshot comes from one member, but --endpoints names %d", n)
	}
	ctx := cmd.Context()
	if timeout := s.connection.spec.RequestTimeout; timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	config.Context = ctx
	client, err := clientv3.New(*config)
	if err != nil {
		return fmt.Errorf("connect to %s: %w", config.Endpoints[0], err)
	}
	defer func() { _ = client.Close() }() // The file is safe by then.
	size, err := backup.Save(ctx, pb.NewMaintenanceClient(client.ActiveConnection()), args[0], snapshotProgress(cmd))
	if err != nil {
		return fmt.Errorf("save a snapshot from %s: %w", config.Endpoints[0], err)
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "Snapshot saved at %s (%s)\n", args[0], humanize.Bytes(uint64(size)))
	return err
}
