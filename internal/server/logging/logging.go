// Package logging builds the server's logger from etcd's logging settings.
//
// Records carry the fields that pipelines built for etcd expect: ts, level in
// lower case, caller and msg. Both formats escape their values, so text from a client
// cannot forge a record. Writes are synchronous; nothing is buffered.
package logging

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"gopkg.in/natefinch/lumberjack.v2"

	"github.com/tenure-db/tenure/internal/server/config"
)

// These mark the record that says why the server stops, and pass every --log-level.
const (
	// LevelExit is written as "error".
	LevelExit = slog.LevelError + 2
	// LevelFatal is only for a member whose data directory is of no more use.
	// Bitnami's start script deletes the directory when it reads "fatal".
	LevelFatal = slog.LevelError + 4
)

var levels = map[string]slog.Level{
	"debug": slog.LevelDebug,
	"info":  slog.LevelInfo,
	"warn":  slog.LevelWarn,
	"error": slog.LevelError,
	"panic": LevelExit,
	"fatal": LevelExit,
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

	opts := &slog.HandlerOptions{AddSource: true, Level: levels[cfg.Level], ReplaceAttr: etcdFields}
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
	for _, name := range cfg.Files() {
		// Opened even for rotation, which would otherwise fail unseen at the first record.
		f, err := os.OpenFile(name, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o640)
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
		files = append(files, rotating(name, cfg.Rotation))
	}
	return files, nil
}

func rotating(name string, r config.Rotation) io.WriteCloser {
	return &lumberjack.Logger{
		Filename: name, MaxSize: r.MaxMegabytes, MaxAge: r.MaxDays, MaxBackups: r.MaxBackups,
		LocalTime: r.LocalTime, Compress: r.Compress,
	}
}

func etcdFields(groups []string, a slog.Attr) slog.Attr {
	switch {
	case a.Value.Kind() == slog.KindDuration:
		return slog.String(a.Key, a.Value.Duration().String())
	case len(groups) > 0:
	case a.Key == slog.SourceKey && a.Value.Kind() == slog.KindAny:
		// slog leaves out a source that is empty.
		if source, ok := a.Value.Any().(*slog.Source); ok && source.File != "" {
			dir, file := path.Split(source.File)
			return slog.String("caller", fmt.Sprintf("%s/%s:%d", path.Base(dir), file, source.Line))
		}
	case a.Key == slog.MessageKey:
		return a
	case a.Key == slog.TimeKey && a.Value.Kind() == slog.KindTime:
		return slog.String("ts", a.Value.Time().Format("2006-01-02T15:04:05.000000Z0700"))
	case a.Key == slog.LevelKey:
		if level, ok := a.Value.Any().(slog.Level); ok {
			return slog.String(a.Key, levelName(level))
		}
	}
	return defuse(a)
}

// deadlyTexts make Bitnami's start script delete the data directory, wherever in
// the log they stand. Those of its texts that have quotes cannot occur in a value.
var deadlyTexts = strings.NewReplacer(
	"the member has been permanently removed from the cluster", "the member has been permanently_removed from the cluster",
	"ignored streaming request; ID mismatch", "ignored streaming request; ID_mismatch",
)

// defuse alters those texts in a value, which may be a client's key or a
// stranger's answer. Only the member's own messages may give such a verdict.
// It also quotes a value that could steer a terminal.
func defuse(a slog.Attr) slog.Attr {
	if a.Value.Kind() != slog.KindString && a.Value.Kind() != slog.KindAny {
		return a
	}
	text := a.Value.String()
	harmless := deadlyTexts.Replace(text)
	if strings.ContainsFunc(harmless, isUnescapedControl) {
		harmless = strconv.Quote(harmless)
	}
	if harmless != text {
		return slog.String(a.Key, harmless)
	}
	return a
}

// isUnescapedControl reports whether a character can steer a terminal, and JSON leaves it as it is.
func isUnescapedControl(r rune) bool { return r > '~' && !unicode.IsGraphic(r) }

func levelName(level slog.Level) string {
	if level >= LevelFatal {
		return "fatal"
	}
	return strings.ToLower(min(level, slog.LevelError).String())
}
