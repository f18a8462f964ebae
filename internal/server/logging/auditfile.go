package logging

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/tenure-db/tenure/internal/server/config"
)

// OpenAuditFile opens the file of the audit log, which rotates. A pipe or a
// device is written as it is, since to rotate it would be to replace it.
func OpenAuditFile(path string, r config.Rotation) (io.WriteCloser, error) {
	// Without O_NONBLOCK, a pipe that has no reader would hold up the start.
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	if !info.Mode().IsRegular() {
		return f, nil
	}
	if endsMidLine(path, info.Size()) {
		_, _ = f.WriteString("\n") // A full disk must not keep the member from starting.
	}
	if err := f.Close(); err != nil {
		return nil, err
	}
	// Rotation would otherwise rename a link, and begin a new file on the link's disk.
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return nil, err
	}
	return rotating(target, r), nil
}

// endsMidLine reports whether a crash or a full disk cut the file's last line short.
func endsMidLine(path string, size int64) bool {
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	var last [1]byte
	_, err = f.ReadAt(last[:], size-1)
	return err == nil && last[0] != '\n'
}
