package server

import (
	"log/slog"
	"net/http"
	"os"
	"runtime"
	"strings"
	"syscall"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/version"
)

// newRegistry returns a registry with the series that describe the process.
func newRegistry(cfg *config.Config) *prometheus.Registry {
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
	exportFiles(promauto.With(registry))
	exportGates(promauto.With(registry), cfg)
	return registry
}

// exportFiles gives etcd's names to what process_open_fds and process_max_fds say.
func exportFiles(f promauto.Factory) {
	f.NewGaugeFunc(prometheus.GaugeOpts{Name: "os_fd_used", Help: "Open file descriptors."}, func() float64 {
		open, _ := os.ReadDir("/dev/fd") // Without it the count is zero.
		return float64(len(open))
	})
	f.NewGaugeFunc(prometheus.GaugeOpts{Name: "os_fd_limit", Help: "The limit on open file descriptors."}, func() float64 {
		var files syscall.Rlimit
		_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // Only a bad argument fails.
		return float64(files.Cur)
	})
}

func exportGates(f promauto.Factory, cfg *config.Config) {
	gates := f.NewGaugeVec(prometheus.GaugeOpts{Name: "etcd_server_feature_enabled", Help: "1 if a feature gate is on."}, []string{"name", "stage"})
	for name, on := range map[string]bool{
		"InitialCorruptCheck": cfg.InitialCorruptCheck,
		"CompactHashCheck":    cfg.CorruptCheckInterval > 0,
		"SetMemberLocalAddr":  cfg.DialFromPeerURL,
	} {
		gate := gates.WithLabelValues(name, "ALPHA")
		if on {
			gate.Set(1)
		}
	}
}

func metricsHandler(registry *prometheus.Registry, log *slog.Logger) http.Handler {
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		ErrorLog:      slog.NewLogLogger(log.Handler(), slog.LevelWarn),
		ErrorHandling: promhttp.ContinueOnError, // one broken series must not hide the others
	})
}
