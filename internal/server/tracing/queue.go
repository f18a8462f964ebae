package tracing

import (
	"context"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	sdk "go.opentelemetry.io/otel/sdk/trace"
)

const (
	queueSpans    = 4096
	batchSpans    = 512
	batchInterval = time.Second
	exportTimeout = 5 * time.Second
)

// queue is a span processor. It stands in for the SDK's batching one, which
// does not say what it drops and reports failures through a global handler.
type queue struct {
	exporter sdk.SpanExporter
	log      *slog.Logger
	spans    chan sdk.ReadOnlySpan
	flushes  chan chan struct{} // each is closed once the queue has been sent
	cancel   context.CancelFunc
	done     chan struct{}
	failing  bool // the last export failed; only run touches it

	exported, overflowed, failed prometheus.Counter
}

func startQueue(exporter sdk.SpanExporter, log *slog.Logger, reg prometheus.Registerer) *queue {
	metrics := promauto.With(reg)
	dropped := metrics.NewCounterVec(prometheus.CounterOpts{
		Name: "tenure_tracing_spans_dropped_total", Help: "Spans that never reached the collector, by reason.",
	}, []string{"reason"})
	ctx, cancel := context.WithCancel(context.Background())
	q := &queue{
		exporter: exporter, log: log, cancel: cancel,
		spans:      make(chan sdk.ReadOnlySpan, queueSpans),
		flushes:    make(chan chan struct{}),
		done:       make(chan struct{}),
		overflowed: dropped.WithLabelValues("queue_full"),
		failed:     dropped.WithLabelValues("export_failed"),
		exported: metrics.NewCounter(prometheus.CounterOpts{
			Name: "tenure_tracing_spans_exported_total", Help: "Spans that the collector accepted.",
		}),
	}
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_tracing_queue_spans", Help: "Finished spans waiting to be sent.",
	}, func() float64 { return float64(len(q.spans)) })
	go q.run(ctx)
	return q
}

func (q *queue) OnStart(context.Context, sdk.ReadWriteSpan) {}

// OnEnd never blocks the call that the span describes.
func (q *queue) OnEnd(span sdk.ReadOnlySpan) {
	select {
	case q.spans <- span:
	default:
		q.overflowed.Inc()
	}
}

func (q *queue) ForceFlush(ctx context.Context) error {
	flushed := make(chan struct{})
	select {
	case q.flushes <- flushed:
		select {
		case <-flushed:
		case <-ctx.Done():
		}
	case <-q.done:
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (q *queue) Shutdown(ctx context.Context) error {
	err := q.ForceFlush(ctx)
	q.cancel()
	<-q.done
	_ = q.exporter.Shutdown(ctx) // it only closes the connection
	return err
}

func (q *queue) run(ctx context.Context) {
	defer close(q.done)
	tick := time.NewTicker(batchInterval)
	defer tick.Stop()
	batch := make([]sdk.ReadOnlySpan, 0, batchSpans)
	send := func() {
		q.export(ctx, batch)
		clear(batch)
		batch = batch[:0]
	}
	add := func(span sdk.ReadOnlySpan) {
		batch = append(batch, span)
		if len(batch) == batchSpans {
			send()
		}
	}
	for {
		select {
		case span := <-q.spans:
			add(span)
		case <-tick.C:
			send()
		case flushed := <-q.flushes:
			for range len(q.spans) {
				add(<-q.spans)
			}
			send()
			close(flushed)
		case <-ctx.Done():
			return
		}
	}
}

func (q *queue) export(ctx context.Context, batch []sdk.ReadOnlySpan) {
	if len(batch) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, exportTimeout)
	defer cancel()
	err := q.exporter.ExportSpans(ctx, batch)
	if err != nil {
		q.failed.Add(float64(len(batch)))
	} else {
		q.exported.Add(float64(len(batch)))
	}
	switch {
	case err != nil && !q.failing:
		q.log.Warn("dropping spans until the tracing collector takes them", "error", err)
	case err == nil && q.failing:
		q.log.Info("the tracing collector takes spans again")
	}
	q.failing = err != nil
}
