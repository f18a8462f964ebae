package server

import (
	"log/slog"
	"net/http"
	"runtime"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/tenure-db/tenure/internal/version"
)

// newRegistry returns a registry with the series that describe the process.
func newRegistry() *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	info := func(name, label, value, help string) {
		promauto.With(registry).NewGauge(prometheus.GaugeOpts{
			Name: name, Help: help, ConstLabels: prometheus.Labels{label: value},
		}).Set(1)
	}
	minor := version.Etcd[:strings.LastIndex(version.Etcd, ".")]
	info("tenure_version", "version", version.Tenure, "1, labelled with Tenure's version.")
	info("etcd_server_version", "server_version", version.Etcd, "1, labelled with the version of etcd whose API is served.")
	info("etcd_cluster_version", "cluster_version", minor, "1, labelled with the major and minor version of that API.")
	info("etcd_server_go_version", "server_go_version", runtime.Version(), "1, labelled with the version of Go that built the server.")
	return registry
}

func metricsHandler(registry *prometheus.Registry, log *slog.Logger) http.Handler {
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		ErrorLog:      slog.NewLogLogger(log.Handler(), slog.LevelWarn),
		ErrorHandling: promhttp.ContinueOnError, // one broken series must not hide the others
	})
}
