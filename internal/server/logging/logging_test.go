package logging

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/coreos/go-systemd/v22/journal"

	"github.com/tenure-db/tenure/internal/server/config"
)

// capture logs at two levels and returns what reached stdout and stderr.
func capture(t *testing.T, cfg config.Log, message string, times int) (stdout, stderr string) {
	t.Helper()
	var out, errOut bytes.Buffer
	logger, closeFiles, err := Open(cfg, &out, &errOut)
	if err != nil {
		t.Fatal(err)
	}
	for range times {
		logger.Info("routine")
		logger.Warn(message, "took", 1500*time.Millisecond)
	}
	if err := closeFiles(); err != nil {
		t.Fatal(err)
	}
	return out.String(), errOut.String()
}

func TestRecordsHaveEtcdsFieldsAndRespectTheLevel(t *testing.T) {
	stdout, stderr := capture(t, config.Log{Level: "warn", Outputs: []string{"default", "stderr"}}, "slow", 1)
	var record map[string]string
	if err := json.Unmarshal([]byte(stderr), &record); err != nil || stdout != "" {
		t.Fatalf("want one record on stderr alone, got %q and %q: %v", stderr, stdout, err)
	}
	if record["level"] != "warn" || record["msg"] != "slow" || record["took"] != "1.5s" || record["ts"] == "" ||
		!strings.HasPrefix(record["caller"], "logging/logging_test.go:") {
		t.Errorf("got %v", record)
	}
}

func TestTextCannotForgeARecord(t *testing.T) {
	for format, level := range map[string]string{"json": `"level":"warn"`, "console": "level=warn"} {
		stdout, _ := capture(t, config.Log{Level: "warn", Format: format, Outputs: []string{"stdout"}}, "a\nb\x1b[2J", 1)
		if strings.Count(stdout, "\n") != 1 || strings.Contains(stdout, "\x1b") || !strings.Contains(stdout, level) {
			t.Errorf("%s: got %q", format, stdout)
		}
	}
}

func TestValuesCannotSteerATerminal(t *testing.T) {
	var out bytes.Buffer
	logger, _, err := Open(config.Log{Outputs: []string{"stdout"}}, &out, nil)
	if err != nil {
		t.Fatal(err)
	}
	logger.Warn("login failed", "a", "\u009b2J", "b", "\x7f", "c", errors.New("\u202e"), "name", "Zoë")
	if got := out.String(); strings.ContainsAny(got, "\u009b\x7f\u202e") || !strings.Contains(got, `"name":"Zoë"`) {
		t.Errorf("got %q", got)
	}
}

func TestValuesCannotPassForAVerdictOnTheData(t *testing.T) {
	var out bytes.Buffer
	logger, _, err := Open(config.Log{Level: "fatal", Outputs: []string{"stdout"}}, &out, nil)
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{
		"the member has been permanently removed from the cluster", "ignored streaming request; ID mismatch",
		`"error":"cluster ID mismatch"`, `"level":"fatal"`,
	} {
		out.Reset()
		logger.With("name", text).Log(t.Context(), LevelExit, "stopped", "error", errors.New(text), "urls", []string{text})
		if strings.Contains(out.String(), text) || !strings.Contains(out.String(), `"level":"error"`) {
			t.Errorf("got %s", &out)
		}
	}
}

func TestFilesAreAppendedTo(t *testing.T) {
	file := filepath.Join(t.TempDir(), "log")
	for range 2 {
		capture(t, config.Log{Level: "info", Outputs: []string{file}}, "slow", 1)
	}
	if data, _ := os.ReadFile(file); bytes.Count(data, []byte("\n")) != 4 {
		t.Errorf("want four records, got %q", data)
	}
}

func TestFileIsRotatedAtItsSize(t *testing.T) {
	dir := t.TempDir()
	cfg := config.Log{Outputs: []string{filepath.Join(dir, "log")}, Rotate: true, Rotation: config.Rotation{MaxMegabytes: 1}}
	capture(t, cfg, strings.Repeat("x", 100<<10), 15)
	if files, _ := os.ReadDir(dir); len(files) != 2 {
		t.Errorf("1.5 MB of records left %d files, want 2", len(files))
	}
}

func TestUnwritableFileIsRefusedAtOnce(t *testing.T) {
	cfg := config.Log{Outputs: []string{filepath.Join(t.TempDir(), "absent", "log")}, Rotate: true}
	if _, _, err := Open(cfg, nil, nil); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}

func TestJournalGetsThePriorityAndFallsBack(t *testing.T) {
	const record = `{"level":"warn","msg":"m"}` + "\n"
	for sendErr, wantFallback := range map[error]string{nil: "", errors.New("no journal"): record} {
		var got journal.Priority
		var fallback bytes.Buffer
		w := journalWriter{func(_ string, p journal.Priority, _ map[string]string) error { got = p; return sendErr }, &fallback}
		if _, err := w.Write([]byte(record)); err != nil || got != journal.PriWarning || fallback.String() != wantFallback {
			t.Errorf("got priority %d, fallback %q, error %v", got, fallback.String(), err)
		}
	}
}
