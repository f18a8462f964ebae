package main

import (
	"errors"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/server"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/server/logging"
)

// serve runs a member until the command's context ends.
func serve(root *cobra.Command, args []string) error {
	cfg, err := config.Load(args, os.Environ())
	switch {
	case errors.Is(err, config.ErrHelp):
		return root.Help()
	case errors.Is(err, config.ErrVersion):
		printVersion(root.OutOrStdout())
		return nil
	case err != nil:
		return err
	}

	// A log collector that goes away must not take the member with it.
	signal.Ignore(syscall.SIGPIPE)
	logger, closeLog, err := logging.Open(cfg.Log, root.OutOrStdout(), root.ErrOrStderr())
	if err != nil {
		return err
	}
	defer closeLog() //nolint:errcheck // There is nowhere left to report it.
	for _, warning := range cfg.Warnings {
		logger.Warn(warning)
	}

	if err = server.Run(root.Context(), cfg, logger); err != nil {
		// Once for the log's readers, and once, from main, for whoever is at the terminal.
		logger.Log(root.Context(), logging.LevelFatal, "member stopped", "error", err)
	}
	return err
}
