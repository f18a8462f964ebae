package pebblestore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"golang.org/x/time/rate"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// retryPause spaces out the retries that Pebble would make without a break.
const retryPause = 250 * time.Millisecond

// health receives Pebble's logs and failures. The first failure is final: from
// then on the store reads nothing, and its files do not change.
type health struct {
	logger  *slog.Logger
	onFatal func(error)

	// working ends when the store fails or begins to close, with the cause.
	working context.Context
	stop    context.CancelCauseFunc

	failOnce sync.Once
	failure  atomic.Pointer[error]

	// giveUp ends the waiting for a full disk. So does a store that is opening,
	// since it has nothing to lose.
	giveUp   <-chan struct{}
	opened   atomic.Bool
	fullLog  rate.Sometimes
	pauseDue atomic.Bool
}

func newHealth(o Options) *health {
	h := &health{logger: o.Logger, onFatal: o.OnFatal, giveUp: o.GiveUp, fullLog: rate.Sometimes{Interval: time.Minute}}
	h.working, h.stop = context.WithCancelCause(context.Background())
	return h
}

func (h *health) fail(cause error) {
	h.failOnce.Do(func() {
		h.failure.Store(&cause)
		h.stop(cause)
		if errors.Is(context.Cause(h.working), ErrClosed) {
			return
		}
		h.logger.Error("the store failed", "error", cause)
		if h.onFatal != nil {
			h.onFatal(cause)
		}
	})
}

func (h *health) err() error {
	if cause := h.failure.Load(); cause != nil {
		return *cause
	}
	return nil
}

// judge returns the store's failure in preference to a call's own result, which
// may be only a consequence, or a success that cannot be trusted.
func (h *health) judge(result error) error {
	if cause := h.err(); cause != nil {
		return cause
	}
	return result
}

// pause waits before a retry, and reports whether the retry is still wanted.
func (h *health) pause() bool {
	if !h.opened.Load() {
		return false
	}
	select {
	case <-time.After(retryPause):
		return true
	case <-h.working.Done():
		return false
	case <-h.giveUp:
		return false
	}
}

func (h *health) noteFull(err error) {
	h.fullLog.Do(func() { h.logger.Warn("the disk is full; the store will try again", "error", err) })
}

// backgroundError judges a failed write of a table. A full disk can be
// emptied, and the log still has what was not flushed. Nothing else is retried.
func (h *health) backgroundError(err error) {
	switch {
	case errors.Is(err, context.Canceled), errors.Is(err, pebble.ErrCancelledCompaction), errors.Is(err, pebble.ErrClosed):
	case h.err() != nil:
		// Pebble retries until it is closed, and holds a lock meanwhile.
		time.Sleep(time.Millisecond)
	case store.IsDiskFull(err):
		h.noteFull(err)
		h.pauseDue.Store(true)
	default:
		h.fail(fmt.Errorf("the state's disk failed: %w", err))
	}
}

func (h *health) corruption(info pebble.DataCorruptionInfo) {
	h.fail(fmt.Errorf("the file %s is %w: %w", info.Path, store.ErrDamaged, info.Details))
}

// Infof implements pebble.Logger.
func (h *health) Infof(format string, args ...any) {
	h.logger.Debug("store", "detail", fmt.Sprintf(format, args...))
}

// Errorf implements pebble.Logger.
func (h *health) Errorf(format string, args ...any) {
	h.logger.Warn("store", "detail", fmt.Sprintf(format, args...))
}

// Fatalf implements pebble.Logger. Pebble expects it to end the process, which a
// library may not do. Whatever Pebble does next is harmless, because a store
// that has failed changes no file and returns no row.
func (h *health) Fatalf(format string, args ...any) {
	h.fail(fmt.Errorf("the store cannot go on: %s", fmt.Sprintf(format, args...)))
}
