package main

import (
	"fmt"
	"io"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/version"
)

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run:   func(cmd *cobra.Command, _ []string) { printVersion(cmd.OutOrStdout()) },
	}
}

// printVersion puts etcd's line first, where scripts and test harnesses look for it.
func printVersion(w io.Writer) {
	fmt.Fprintf(w, "etcd Version: %s\nTenure Version: %s\nGo Version: %s\nGo OS/Arch: %s/%s\n",
		version.Etcd, version.Tenure, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}
