// Package logging builds the server's logger from etcd's logging settings.
//
// Records carry the fields that pipelines built for etcd expect: ts, level in
// lower case, and msg. Both formats escape their values, so text from a client
// cannot forge a record. Writes are synchronous; nothing is buffered.
package logging

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"

	"gopkg.in/natefinch/lumberjack.v2"

	"github.com/tenure-db/tenure/internal/server/config"
)

// LevelFatal marks the record that says why the server stops. It passes every
// --log-level.
const LevelFatal = slog.LevelError + 4

var levels = map[string]slog.Level{
	"debug": slog.LevelDebug,
	"info":  slog.LevelInfo,
	"warn":  slog.LevelWarn,
	"error": slog.LevelError,
	"panic": LevelFatal,
	"fatal": LevelFatal,
}

// Open returns a logger, and a function that closes its files. The outputs
// called stdout and stderr go to the given writers.
func Open(cfg config.Log, stdout, stderr io.Writer) (*slog.Logger, func() error, error) {
	files, err := openFiles(cfg)
	closeFiles := func() (err error) {
		for _, f := range files {
			err = errors.Join(err, f.Close())
		}
		return err
	}
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("--log-outputs: %w", err), closeFiles())
	}

	opts := &slog.HandlerOptions{Level: levels[cfg.Level], ReplaceAttr: etcdFields}
	var handlers []slog.Handler
	add := func(w io.Writer) {
		if cfg.Format == "console" {
			handlers = append(handlers, slog.NewTextHandler(w, opts))
		} else {
			handlers = append(handlers, slog.NewJSONHandler(w, opts))
		}
	}
	for _, f := range files {
		add(f)
	}
	if slices.Contains(cfg.Outputs, "stdout") {
		add(stdout)
	}
	if slices.Contains(cfg.Outputs, "stderr") || slices.Contains(cfg.Outputs, "default") {
		add(stderr)
	}
	if slices.Contains(cfg.Outputs, "systemd/journal") {
		handlers = append(handlers, slog.NewJSONHandler(newJournal(stderr), opts))
	}
	return slog.New(slog.NewMultiHandler(handlers...)), closeFiles, nil
}

// openFiles returns what it has opened, even with an error.
func openFiles(cfg config.Log) ([]io.WriteCloser, error) {
	var files []io.WriteCloser
	for _, path := range cfg.Files() {
		// Opened even for rotation, which would otherwise fail unseen at the first record.
		f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o640)
		if err != nil {
			return files, err
		}
		if !cfg.Rotate {
			files = append(files, f)
			continue
		}
		if err := f.Close(); err != nil {
			return files, err
		}
		r := cfg.Rotation
		files = append(files, &lumberjack.Logger{
			Filename: path, MaxSize: r.MaxMegabytes, MaxAge: r.MaxDays, MaxBackups: r.MaxBackups,
			LocalTime: r.LocalTime, Compress: r.Compress,
		})
	}
	return files, nil
}

func etcdFields(groups []string, a slog.Attr) slog.Attr {
	switch {
	case a.Value.Kind() == slog.KindDuration:
		return slog.String(a.Key, a.Value.Duration().String())
	case len(groups) > 0:
	case a.Key == slog.TimeKey && a.Value.Kind() == slog.KindTime:
		return slog.String("ts", a.Value.Time().Format("2006-01-02T15:04:05.000000Z0700"))
	case a.Key == slog.LevelKey:
		if level, ok := a.Value.Any().(slog.Level); ok {
			return slog.String(a.Key, levelName(level))
		}
	}
	return a
}

func levelName(level slog.Level) string {
	if level >= LevelFatal {
		return "fatal"
	}
	return strings.ToLower(level.String())
}
