package logging

import (
	"errors"
	"fmt"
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
	if errors.Is(err, syscall.ENXIO) {
		return nil, fmt.Errorf("%s is a pipe that nothing reads, or a socket, as standard output is under systemd", path)
	}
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
	return &reopening{WriteCloser: rotating(target, r), path: target}, nil
}

// reopening keeps to the file that is at a path. An operator with a full disk
// removes, moves or empties the log, and later lines must not be lost with it.
type reopening struct {
	// WriteCloser opens the path again at the first write after a Close.
	io.WriteCloser
	path string
	// written is the file as the last write left it.
	written os.FileInfo
}

func (r *reopening) Write(p []byte) (int, error) {
	now, err := os.Stat(r.path)
	if err != nil || !os.SameFile(now, r.written) || now.Size() < r.written.Size() {
		if err := r.Close(); err != nil {
			return 0, err
		}
	}
	n, err := r.WriteCloser.Write(p)
	r.written, _ = os.Stat(r.path) // Nil is the same as no file, so the next write opens it again.
	return n, err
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
