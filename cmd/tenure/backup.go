package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/feed"
)

func newBackupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backup",
		Short: "Back up Tenure or etcd continuously, and restore to any second",
		Long: `Back up Tenure or etcd continuously, and restore to any second.

TARGET is a directory, or s3://BUCKET/PREFIX on any S3-compatible store.`,
		// Without these, a mistyped verb in a job would print help and succeed.
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newBackupRunCommand(), newBackupListCommand(), newBackupVerifyCommand(), newBackupRestoreCommand())
	return cmd
}

func oneTarget(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("%s takes one argument: a directory, or s3://BUCKET/PREFIX", cmd.CommandPath())
	}
	return nil
}

// addClusterFlags gives cmd the connection flags of a command that makes many requests.
func addClusterFlags(cmd *cobra.Command) *connectionFlags {
	return addConnectionFlags(cmd, clientv3.ConfigSpec{
		Endpoints:        []string{defaultEndpoint},
		DialTimeout:      5 * time.Second,
		RequestTimeout:   feed.DefaultTimeout,
		KeepAliveTime:    10 * time.Second,
		KeepAliveTimeout: 30 * time.Second,
	}, "How long to wait for each request")
}

// resolveCluster reads the variables for flags from addClusterFlags, and checks the result.
func resolveCluster(c *connectionFlags) (*clientv3.Config, error) {
	switch err := c.readVariables(); {
	case err != nil:
		return nil, err
	case c.spec.RequestTimeout <= 0 || c.spec.DialTimeout <= 0:
		return nil, errors.New("--command-timeout and --dial-timeout must be positive")
	case len(c.spec.Endpoints) == 0:
		return nil, errors.New("--endpoints is empty")
	}
	return c.clientConfig()
}
