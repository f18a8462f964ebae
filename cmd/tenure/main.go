// Command tenure is a replicated key-value server that speaks etcd's v3 API.
// With no subcommand it is the server, and takes etcd's flags.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/server/config"
)

// subcommands lists the constructor of each subcommand.
var subcommands = []func() *cobra.Command{
	newBackupCommand,
	newDoctorCommand,
	newLeaseCommand,
	newLocksCommand,
	newMoveCommand,
	newRewindCommand,
	newSnapshotCommand,
	newSoakCommand,
	newTopCommand,
	newUICommand,
	newVersionCommand,
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// The first signal asks for an orderly stop. A second one ends the process.
	context.AfterFunc(ctx, stop)
	os.Exit(report(run(ctx, os.Args[1:])))
}

func run(ctx context.Context, args []string) error {
	root := newRootCommand()
	if len(args) == 0 || strings.HasPrefix(args[0], "-") {
		// Cobra would misread etcd's single-dash flags, and take the value in
		// "-name soak" for a subcommand.
		root.SetContext(ctx)
		return serve(root, args)
	}
	root.SetArgs(args)
	return root.ExecuteContext(ctx)
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:               "tenure",
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	for _, build := range subcommands {
		root.AddCommand(build())
	}
	standardHelp := root.HelpFunc()
	root.SetHelpFunc(func(cmd *cobra.Command, args []string) {
		if cmd == root {
			printHelp(root)
		} else {
			standardHelp(cmd, args)
		}
	})
	return root
}

func printHelp(root *cobra.Command) {
	out := root.OutOrStdout()
	fmt.Fprint(out, "Tenure is a replicated key-value server that speaks etcd's v3 API.\n\nUsage:\n")
	fmt.Fprintf(out, "  tenure %-10s %s\n", "[FLAGS]", "Run a member")
	for _, cmd := range root.Commands() {
		if cmd.IsAvailableCommand() {
			fmt.Fprintf(out, "  tenure %-10s %s\n", cmd.Name(), cmd.Short)
		}
	}
	fmt.Fprint(out, "\n", config.Help())
}

// report prints an error, unless its text is empty, and returns the exit
// status: 1, or what the error's ExitCode method says.
func report(err error) int {
	if err == nil {
		return 0
	}
	if err.Error() != "" {
		fmt.Fprintln(os.Stderr, "tenure:", err)
	}
	var coded interface{ ExitCode() int }
	if errors.As(err, &coded) {
		return coded.ExitCode()
	}
	return 1
}
