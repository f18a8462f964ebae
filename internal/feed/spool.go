package feed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/tenure-db/tenure/internal/wake"
)

// spoolReadBytes is the most that one read takes, and the most disk that an
// empty spool keeps.
const spoolReadBytes = 1 << 20

var errSpool = errors.New("cannot use the spool file")

// spool is a queue of bytes in a file, for one reader. The file is written from
// its start again whenever the reader has caught up. Once it reaches its limit,
// writers wait for that.
type spool struct {
	file    *os.File
	limit   int64
	changed wake.Broadcast

	mu            sync.Mutex
	read, written int64
	// ended is what the reader gets after the last byte.
	ended error
}

// CreateUnnamed returns a file in dir whose space returns when it is closed, or
// when the process dies.
func CreateUnnamed(dir string) (*os.File, error) {
	file, err := os.CreateTemp(dir, ".tenure-*")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// when calls try, under the lock, until it reports that it is done.
func (s *spool) when(ctx context.Context, try func() (done bool, err error)) error {
	for {
		changed := s.changed.Next()
		s.mu.Lock()
		done, err := try()
		s.mu.Unlock()
		if done {
			s.changed.Raise()
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// write adds all of data or none of it.
func (s *spool) write(ctx context.Context, data []byte) error {
	return s.when(ctx, func() (bool, error) {
		if s.written > 0 && s.written+int64(len(data)) > s.limit {
			return false, nil
		}
		if _, err := s.file.WriteAt(data, s.written); err != nil {
			return true, fmt.Errorf("%w: %w", errSpool, err)
		}
		s.written += int64(len(data))
		return true, nil
	})
}

// appendTo waits for some bytes, and appends them to dst.
func (s *spool) appendTo(ctx context.Context, dst []byte) ([]byte, error) {
	err := s.when(ctx, func() (bool, error) {
		size := int(min(s.written-s.read, spoolReadBytes))
		if size == 0 {
			return s.ended != nil, s.ended
		}
		grown := slices.Grow(dst, size)[:len(dst)+size]
		if _, err := s.file.ReadAt(grown[len(dst):], s.read); err != nil {
			return true, fmt.Errorf("%w: %w", errSpool, err)
		}
		dst = grown
		s.read += int64(size)
		if s.read == s.written {
			s.rewind()
		}
		return true, nil
	})
	return dst, err
}

func (s *spool) rewind() {
	if s.written > spoolReadBytes {
		_ = s.file.Truncate(0) // A failure costs only disk space.
	}
	s.read = 0
	s.written = 0
}

func (s *spool) end(cause error) {
	s.mu.Lock()
	s.ended = cause
	s.mu.Unlock()
	s.changed.Raise()
}

func (s *spool) unread() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.written - s.read
}
