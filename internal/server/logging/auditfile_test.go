package logging

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/tenure-db/tenure/internal/server/config"
)

func TestAuditFileBeginsAnewWhenItIsTakenAway(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.log")
	file, err := OpenAuditFile(path, config.Rotation{})
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	for _, step := range []struct {
		line   string
		before func() error
	}{
		{"untouched\n", func() error { return nil }},
		{"removed\n", func() error { return os.Remove(path) }},
		{"emptied\n", func() error { return os.Truncate(path, 0) }},
		{"replaced\n", func() error { return errors.Join(os.Rename(path, path+".1"), os.WriteFile(path, nil, 0o600)) }},
	} {
		if err := step.before(); err != nil {
			t.Fatal(err)
		}
		_, err := io.WriteString(file, step.line)
		if got, _ := os.ReadFile(path); err != nil || string(got) != step.line {
			t.Errorf("got %q, want %q: %v", got, step.line, err)
		}
	}
}

func TestAuditPipeWithNoReaderIsNamedAsSuch(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := OpenAuditFile(path, config.Rotation{}); err == nil || !strings.Contains(err.Error(), "a pipe that nothing reads") {
		t.Errorf("got %v", err)
	}
}
