// Package tracing records a span for each sampled gRPC call, joined to the
// caller's trace, and sends the spans to an OTLP collector.
//
// Its memory does not depend on the collector or on how long a stream lives.
// A span takes no events, finished spans wait in one queue of fixed size, and
// a batch that cannot be sent is dropped rather than kept for another try.
// Every drop is counted.
package tracing

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/metric/noop"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// spanLimits bounds one span, whatever the caller sends.
var spanLimits = sdk.SpanLimits{AttributeCountLimit: 16, AttributeValueLengthLimit: 256}

// Options says where spans go and how many are taken.
type Options struct {
	// Address is the collector's host:port, for OTLP over gRPC in clear text.
	Address string
	// ServiceName and InstanceID identify this member. InstanceID may be empty.
	ServiceName, InstanceID string
	// SamplesPerMillion applies to calls that arrive outside any trace. A call
	// inside one follows its caller's decision.
	SamplesPerMillion int

	Logger  *slog.Logger
	Metrics prometheus.Registerer
}

// Tracer owns the span queue and the connection to the collector.
type Tracer struct {
	provider *sdk.TracerProvider
}

// Start returns at once: the collector need not be there, now or ever.
func Start(ctx context.Context, opts Options) (*Tracer, error) {
	redial := backoff.DefaultConfig
	redial.MaxDelay = 5 * time.Second // gRPC's two minutes would lose spans long after the collector is back
	exporter, err := otlptracegrpc.New(ctx,
		otlptracegrpc.WithEndpoint(opts.Address),
		otlptracegrpc.WithInsecure(),
		otlptracegrpc.WithRetry(otlptracegrpc.RetryConfig{Enabled: false}),
		otlptracegrpc.WithDialOption(grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: exportTimeout})),
	)
	if err != nil {
		return nil, fmt.Errorf("tracing to %s: %w", opts.Address, err)
	}
	identity := []attribute.KeyValue{attribute.String("service.name", opts.ServiceName)}
	if opts.InstanceID != "" {
		identity = append(identity, attribute.String("service.instance.id", opts.InstanceID))
	}
	return &Tracer{provider: sdk.NewTracerProvider(
		sdk.WithSpanProcessor(startQueue(exporter, opts.Logger.With("collector", opts.Address), opts.Metrics)),
		sdk.WithResource(resource.NewSchemaless(identity...)),
		sdk.WithSampler(sdk.ParentBased(sdk.TraceIDRatioBased(float64(opts.SamplesPerMillion)/1e6))),
		sdk.WithRawSpanLimits(spanLimits),
	)}, nil
}

// ServerOption makes a gRPC server trace its calls.
func (t *Tracer) ServerOption() grpc.ServerOption {
	return grpc.StatsHandler(otelgrpc.NewServerHandler(
		otelgrpc.WithTracerProvider(t.provider),
		otelgrpc.WithMeterProvider(noop.NewMeterProvider()),
		otelgrpc.WithPropagators(propagation.TraceContext{}),
	))
}

// Stop sends what it can of the queued spans until ctx ends, and drops the rest.
func (t *Tracer) Stop(ctx context.Context) error {
	return t.provider.Shutdown(ctx)
}
