package main

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"filippo.io/age"
	"github.com/dustin/go-humanize"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/archive"
	"github.com/tenure-db/tenure/internal/feed"
)

const shortestBackupInterval = 10 * time.Millisecond

type backupRun struct {
	*archiveFlags
	connection *connectionFlags
	options    archive.RunOptions

	recipients, recipientFiles            []string
	retention, spoolBytes, metricsAddress string
}

func newBackupRunCommand() *cobra.Command {
	b := new(backupRun)
	cmd := &cobra.Command{
		Use:   "run TARGET",
		Short: "Copy every change of a cluster to a directory or an S3 bucket, until stopped",
		Long: `Copy every change of a cluster to a directory or an S3 bucket, until stopped.

It keeps no state of its own, so it may be killed and started anywhere. Of
several on one TARGET, one writes and the others stand by. With auth on, it needs
the root role. Flags that etcdctl has can be given as its variables.`,
		Example: `  tenure backup run /var/backups/tenure
  tenure backup run s3://backups/prod --endpoints https://a:2379,https://b:2379,https://c:2379 \
    --cacert ca.crt --cert client.crt --key client.key --recipients-file backup.pub --retention 30d`,
		Args: oneTarget,
		RunE: b.run,
	}
	b.connection = addClusterFlags(cmd)
	b.archiveFlags = addArchiveFlags(cmd)
	b.addWorkDirFlag(cmd)
	f := cmd.Flags()
	f.StringVar(&b.retention, "retention", "7d", "How far back every point stays restorable, such as 48h or 30d. 0 keeps everything")
	f.DurationVar(&b.options.BaseInterval, "base-interval", 24*time.Hour, "The time between full snapshots")
	f.DurationVar(&b.options.HashInterval, "hash-interval", time.Hour, "The time between the hashes that verify compares, for each of which a member reads all its data. 0 asks for none")
	f.DurationVar(&b.options.Source.Interval, "interval", feed.DefaultInterval, "The time between uploads of changes")
	f.StringArrayVar(&b.recipients, "recipient", nil, "Encrypt for this age public key. May be repeated")
	f.StringArrayVar(&b.recipientFiles, "recipients-file", nil, "Encrypt for the age public keys in this file. May be repeated")
	f.StringVar(&b.spoolBytes, "spool-bytes", humanize.IBytes(feed.DefaultSpoolBytes), "How much to hold in --work-dir while the target is unreachable")
	f.StringVar(&b.metricsAddress, "listen-metrics", "", "Serve /metrics and /livez at HOST:PORT")
	return cmd
}

func (b *backupRun) run(cmd *cobra.Command, args []string) error {
	if err := b.complete(args[0]); err != nil {
		return err
	}
	b.options.Source.Logger = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
	if b.format == "json" {
		b.options.Source.Logger = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), nil))
	}
	if b.metricsAddress != "" {
		stop, err := b.serveMetrics()
		if err != nil {
			return fmt.Errorf("--listen-metrics: %w", err)
		}
		defer stop()
	}
	return archive.Run(cmd.Context(), b.options)
}

func (b *backupRun) complete(location string) (err error) {
	o := &b.options
	o.Retention, err = parseDays(b.retention)
	if err != nil || o.Retention < 0 {
		return fmt.Errorf("--retention %q is not a length of time, such as 48h or 30d", b.retention)
	}
	spoolBytes, err := humanize.ParseBytes(b.spoolBytes)
	switch {
	case err != nil || spoolBytes == 0 || spoolBytes > math.MaxInt64:
		return fmt.Errorf("--spool-bytes %q is not a positive size, such as 1GiB", b.spoolBytes)
	case o.Source.Interval < shortestBackupInterval || o.Source.Interval > time.Hour:
		return fmt.Errorf("--interval must be from %s to 1h", shortestBackupInterval)
	case o.BaseInterval < o.Source.Interval:
		return errors.New("--base-interval must be at least --interval")
	case o.HashInterval < 0:
		return errors.New("--hash-interval cannot be negative")
	}
	client, err := resolveCluster(b.connection)
	if err != nil {
		return err
	}
	o.Source.Client = *client
	o.Source.Timeout = b.connection.spec.RequestTimeout
	o.Source.SpoolBytes = int64(spoolBytes)
	o.Source.Dir = b.workDir
	o.Recipients, err = b.readRecipients()
	if err != nil {
		return err
	}
	o.Target, err = b.open(location)
	if err != nil {
		return err
	}
	return b.checkWorkDir()
}

// readRecipients refuses a flag or a file that holds no key, so that a mistake never turns encryption off.
func (b *backupRun) readRecipients() (all []age.Recipient, err error) {
	texts := slices.Clone(b.recipients)
	for _, path := range b.recipientFiles {
		text, err := readText(path)
		if err != nil {
			return nil, fmt.Errorf("--recipients-file: %w", err)
		}
		texts = append(texts, text)
	}
	for i, text := range texts {
		recipients, err := age.ParseRecipients(strings.NewReader(strings.TrimSpace(text)))
		// The library's message may quote the text, which may be a private key.
		if err != nil && i < len(b.recipients) {
			return nil, errors.New("--recipient must be an age public key, which begins age1")
		}
		if err != nil {
			return nil, fmt.Errorf("--recipients-file: %s must hold age public keys, one to a line, each beginning age1", b.recipientFiles[i-len(b.recipients)])
		}
		all = append(all, recipients...)
	}
	if len(all) > 0 {
		// Some kinds of key cannot be mixed.
		_, err = age.Encrypt(new(strings.Builder), all...)
	}
	return all, err
}

func (b *backupRun) serveMetrics() (stop func(), err error) {
	listener, err := net.Listen("tcp", strings.TrimPrefix(b.metricsAddress, "http://"))
	if err != nil {
		return nil, err
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	b.options.Metrics = registry
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	server := &http.Server{Handler: mux, ReadTimeout: time.Minute, WriteTimeout: time.Minute}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // It ends when it is closed.
	return func() {
		_ = server.Close()
		serving.Wait()
	}, nil
}
