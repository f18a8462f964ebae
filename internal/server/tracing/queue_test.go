package tracing

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
)

// stalledExporter answers nothing until resumed is closed.
type stalledExporter struct {
	*tracetest.NoopExporter
	resumed chan struct{}
}

func (e stalledExporter) ExportSpans(ctx context.Context, _ []sdk.ReadOnlySpan) error {
	select {
	case <-e.resumed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func count(c prometheus.Counter) int {
	var m dto.Metric
	_ = c.Write(&m)
	return int(m.GetCounter().GetValue())
}

func end(q *queue, spans int) {
	span := tracetest.SpanStub{Name: "call"}.Snapshot()
	for range spans {
		q.OnEnd(span)
	}
	synctest.Wait()
}

func TestEverySpanIsExportedOrCountedAsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		exporter := stalledExporter{resumed: make(chan struct{})}
		q := startQueue(exporter, slog.New(slog.DiscardHandler), nil)
		end(q, batchSpans) // now stuck in an export
		end(q, queueSpans+100)
		time.Sleep(exportTimeout + time.Millisecond)
		close(exporter.resumed)
		if err := q.Shutdown(t.Context()); err != nil {
			t.Fatal(err)
		}
		got := [3]int{count(q.failed), count(q.overflowed), count(q.exported)}
		if want := [3]int{batchSpans, 100, queueSpans}; got != want {
			t.Errorf("failed, overflowed, exported: got %v, want %v", got, want)
		}
	})
}

func TestShutdownDoesNotWaitForAStalledCollector(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := startQueue(stalledExporter{}, slog.New(slog.DiscardHandler), nil)
		end(q, 3*batchSpans)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		start := time.Now()
		if err := q.Shutdown(ctx); err == nil || time.Since(start) != time.Second {
			t.Errorf("returned %v after %v", err, time.Since(start))
		}
	})
}
