package main

import (
	"context"
	"errors"
	"log/slog"
	_ "net/http/pprof" // For --enable-pprof. Nothing serves the default mux itself.
	"os"
	"os/signal"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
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
	defer closeLog()             //nolint:errcheck // There is nowhere left to report it.
	stopTuning := tuneGC(logger) // Before the member reads the memory limit.
	defer stopTuning()

	ctx := root.Context()
	err = runMember(ctx, cfg, logger)
	switch {
	case errors.Is(err, server.ErrRemoved):
		// This is no failure, or a supervisor would keep restarting the member.
		// systemd counts any exit of a service that was never ready as one.
		notifySystemd(logger, daemon.SdNotifyReady)
		return nil
	case ctx.Err() != nil && errors.Is(err, context.Canceled):
		logger.Info("stopped while starting")
		return nil
	case err != nil:
		// Once for the log's readers, and once, from main, for whoever is at the terminal.
		level := logging.LevelExit
		if errors.Is(err, server.ErrMustRejoin) {
			level = logging.LevelFatal
		}
		logger.Log(ctx, level, "member stopped", "error", err)
	}
	return err
}

// runMember serves until ctx ends or the member stops by itself.
func runMember(ctx context.Context, cfg *config.Config, logger *slog.Logger) error {
	member, err := server.Start(ctx, cfg, server.Options{Logger: logger})
	if err != nil {
		return err
	}
	if member.AwaitReady(ctx) != nil {
		return member.Close()
	}
	notifySystemd(logger, daemon.SdNotifyReady)
	select {
	case <-member.Done():
	case <-ctx.Done():
		notifySystemd(logger, daemon.SdNotifyStopping)
	}
	return member.Close()
}

// notifySystemd does nothing unless systemd started the process.
func notifySystemd(logger *slog.Logger, state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		logger.Warn("cannot notify systemd", "state", state, "error", err)
	}
}
