package pebblestore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"syscall"
	"time"

	"github.com/cockroachdb/pebble/v2"
)

// fullDiskPause spaces out retries on a full disk, which Pebble would make
// without a break. It is short because Pebble holds a lock meanwhile.
const fullDiskPause = 50 * time.Millisecond

// health receives Pebble's logs and failures.
type health struct {
	logger  *slog.Logger
	onFatal func(error)

	// failed closes at the first failure, which is cause. wedged closes if a
	// goroutine of Pebble's has been halted, perhaps holding its locks.
	failed, wedged      chan struct{}
	failOnce, wedgeOnce sync.Once
	cause               error
}

func newHealth(o Options) *health {
	return &health{logger: o.Logger, onFatal: o.OnFatal, failed: make(chan struct{}), wedged: make(chan struct{})}
}

func (h *health) fail(cause error) {
	h.failOnce.Do(func() {
		h.cause = cause
		close(h.failed)
		h.logger.Error("the store failed", "error", cause)
		if h.onFatal != nil {
			h.onFatal(cause)
		}
	})
}

func (h *health) err() error {
	select {
	case <-h.failed:
		return h.cause
	default:
		return nil
	}
}

// guard runs a call that writes files, and returns the store's failure in
// preference to the call's own result. It does not wait for the call after a
// failure, since Pebble would retry for ever.
func (h *health) guard(call func() error) error {
	if err := h.err(); err != nil {
		return err
	}
	err := h.callUntil(h.failed, call)
	if cause := h.err(); cause != nil && err == nil {
		return cause
	}
	return err
}

// callUntil runs a call that might never return, and stops waiting for it once
// giveUp is closed.
func (h *health) callUntil(giveUp <-chan struct{}, call func() error) error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	select {
	case err := <-done:
		return err
	case <-giveUp:
		return h.cause
	}
}

// backgroundError judges a failed write of a table. A full disk can be
// emptied, and the log still has what was not flushed. Nothing else is retried.
func (h *health) backgroundError(err error) {
	switch {
	case errors.Is(err, context.Canceled), errors.Is(err, pebble.ErrCancelledCompaction), errors.Is(err, pebble.ErrClosed):
		return
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		h.logger.Warn("the disk is full; the store will try again", "error", err)
	default:
		h.fail(fmt.Errorf("writing to disk: %w", err))
	}
	time.Sleep(fullDiskPause)
}

func (h *health) corruption(info pebble.DataCorruptionInfo) {
	h.fail(fmt.Errorf("the file %s is damaged: %w", info.Path, info.Details))
}

// Infof implements pebble.Logger.
func (h *health) Infof(format string, args ...any) {
	h.logger.Debug("store", "detail", fmt.Sprintf(format, args...))
}

// Errorf implements pebble.Logger.
func (h *health) Errorf(format string, args ...any) {
	h.logger.Warn("store", "detail", fmt.Sprintf(format, args...))
}

// Fatalf implements pebble.Logger. Pebble would go on as if the step had worked
// if this returned, so it halts the goroutine and leaves the member to stop with
// a message.
func (h *health) Fatalf(format string, args ...any) {
	h.fail(fmt.Errorf("the store cannot go on: %s", fmt.Sprintf(format, args...)))
	h.wedgeOnce.Do(func() { close(h.wedged) })
	select {}
}
