// Package audit writes a member's audit log: one line of JSON for each thing
// that removes data, changes who may do what, or was refused permission.
//
// No line holds a value or a password. Recording never waits for the disk: lines
// wait in a bounded queue, and those that do not fit are counted, and their
// number is written where they would have been. A nil *Log records nothing.
package audit

import (
	"bytes"
	"io"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/tenure-db/tenure/internal/wake"
)

const (
	// queueBytes bounds the lines that wait, besides those being written.
	queueBytes = 8 << 20
	// writeBytes bounds one write, which must fit the smallest file that rotates.
	writeBytes = 256 << 10
	// The writer rests between batches, so that many lines share a system call.
	writeInterval = 50 * time.Millisecond
	retryInterval = time.Second
	// closePatience is how long a member that stops waits for the log's disk.
	closePatience = 2 * time.Second
)

// Options configures a Log.
type Options struct {
	// Member is the name that each line bears.
	Member string
	// Puts asks for puts to be recorded too.
	Puts bool
	// Logger is told when the file cannot be written.
	Logger *slog.Logger
	// Metrics receives the package's series. Nil exports none.
	Metrics prometheus.Registerer
}

// Log is an audit log. It is safe for concurrent use.
type Log struct {
	opts Options
	file io.WriteCloser

	mu    sync.Mutex
	queue []byte
	// dropped counts the lines that were dropped after those in the queue.
	dropped int64

	filled        wake.Signal
	closing, done chan struct{}

	written, drops, failures prometheus.Counter
}

// Start returns a log that writes to file, and closes it when it is closed.
func Start(file io.WriteCloser, o Options) *Log {
	l := &Log{opts: o, file: file, filled: wake.NewSignal(), closing: make(chan struct{}), done: make(chan struct{})}
	metrics := promauto.With(o.Metrics)
	counter := func(name, help string) prometheus.Counter {
		return metrics.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	l.written = counter("tenure_audit_lines_written_total", "Lines written to the audit log.")
	l.drops = counter("tenure_audit_lines_dropped_total", "Lines of the audit log that were dropped, because its disk was slow or full.")
	l.failures = counter("tenure_audit_write_failures_total", "Writes to the audit log that failed, and will be tried again.")
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_audit_queue_bytes", Help: "Size of the lines that wait for the audit log's disk.",
	}, func() float64 {
		l.mu.Lock()
		defer l.mu.Unlock()
		return float64(len(l.queue))
	})
	go l.run()
	return l
}

// Record queues an event's line, or drops it.
func (l *Log) Record(e *Event) {
	if l == nil {
		return
	}
	var space [512]byte
	line := e.appendLine(space[:0], time.Now(), l.opts.Member)

	l.mu.Lock()
	defer l.mu.Unlock()
	// After one drop all are dropped until the queue is taken, so the gap is in one place.
	if l.dropped > 0 || len(l.queue)+len(line) > queueBytes {
		l.dropped++
		l.drops.Inc()
		return
	}
	if len(l.queue) == 0 {
		l.filled.Raise()
	}
	l.queue = append(l.queue, line...)
}

// Close writes what is queued, unless the disk does not take it in time. The
// writer is then left behind, since a write that hangs cannot be interrupted.
func (l *Log) Close() {
	close(l.closing)
	select {
	case <-l.done:
	case <-time.After(closePatience):
		l.opts.Logger.Warn("the audit log's last lines are lost, because its disk does not answer")
	}
}

func (l *Log) run() {
	defer close(l.done)
	var batch []byte
	for last := false; !last; {
		select {
		case <-l.filled:
		case <-l.closing:
		}
		last = !l.rest(writeInterval)
		batch = l.take(batch)
		if unwritten, err := l.write(batch); err != nil {
			lost := lines(unwritten) + lines(l.take(nil))
			l.opts.Logger.Warn("the audit log's last lines are lost", "lines", lost, "error", err)
			last = true
		}
	}
	if err := l.file.Close(); err != nil {
		l.opts.Logger.Warn("the audit log could not be closed", "error", err)
	}
}

// rest waits for a while, and reports whether the log is still open.
func (l *Log) rest(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-l.closing:
		return false
	}
}

// take returns the queued lines, with a note of any that were dropped after them.
// The queue gets the spare buffer, unless a burst has made that large.
func (l *Log) take(spare []byte) []byte {
	if cap(spare) > queueBytes/8 {
		spare = nil
	}
	l.mu.Lock()
	batch := l.queue
	dropped := l.dropped
	l.queue = spare[:0]
	l.dropped = 0
	l.mu.Unlock()

	if dropped > 0 {
		note := Event{Kind: "dropped", Automatic: true, Count: dropped}
		batch = note.appendLine(batch, time.Now(), l.opts.Member)
	}
	return batch
}

// write writes whole lines at a time, so that no rotation splits one. It goes on
// from where a write failed, and gives up only when the log is closed.
func (l *Log) write(batch []byte) (unwritten []byte, err error) {
	failing := false
	open := true
	for len(batch) > 0 {
		piece := batch[:min(len(batch), writeBytes)]
		piece = piece[:bytes.LastIndexByte(piece, '\n')+1]
		n, err := l.file.Write(piece)
		l.written.Add(float64(lines(piece[:n])))
		batch = batch[n:]
		if err == nil {
			continue
		}
		l.failures.Inc()
		if !open {
			return batch, err
		}
		if !failing {
			l.opts.Logger.Warn("the audit log cannot be written; its lines wait, and are dropped when too many do", "error", err)
		}
		failing = true
		open = l.rest(retryInterval)
	}
	if failing {
		l.opts.Logger.Info("the audit log can be written again")
	}
	return nil, nil
}

func lines(text []byte) int { return bytes.Count(text, []byte{'\n'}) }
