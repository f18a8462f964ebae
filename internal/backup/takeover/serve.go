package takeover

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/backup/etcdfile"
)

const (
	reportPath   = "/tenure/takeover/report"
	databasePath = "/tenure/takeover/database/"

	maxHeaderBytes = 8 << 10
	drainTimeout   = time.Second
)

// databaseName names the data that a report describes, so that a download never
// yields other data than was chosen.
func (r report) databaseName() string {
	return fmt.Sprintf("%x-%x-%d", r.Cluster.ID, r.Member, r.Applied)
}

// serve answers the other members until stop is called.
func (t *Takeover) serve(listeners []net.Listener) (stop func()) {
	routes := http.NewServeMux()
	routes.HandleFunc("GET "+reportPath, func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(t.report()) // The caller asks again.
	})
	routes.HandleFunc("GET "+databasePath+"{name}", t.serveDatabase)
	// Members that still run etcd keep calling. They would take 403 or 410 to mean
	// that they have been removed, and 412 to mean a wrong cluster.
	routes.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "this member runs Tenure, and waits for the others to", http.StatusServiceUnavailable)
	})
	return ServeHTTP(listeners, routes, t.dir.Logger)
}

// ServeHTTP serves short-lived connections until stop is called, which closes the
// listeners.
func ServeHTTP(listeners []net.Listener, handler http.Handler, logger *slog.Logger) (stop func()) {
	web := &http.Server{
		Handler: handler, MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: askTimeout,
		ErrorLog: slog.NewLogLogger(logger.Handler(), slog.LevelDebug),
	}
	web.SetKeepAlivesEnabled(false)
	var serving sync.WaitGroup
	for _, l := range listeners {
		serving.Go(func() { _ = web.Serve(l) }) // It fails only when the listener closes.
	}
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
		defer cancel()
		if web.Shutdown(ctx) != nil {
			_ = web.Close()
		}
		serving.Wait()
	}
}

func (t *Takeover) report() report {
	t.mu.Lock()
	r := t.own
	t.mu.Unlock()
	r.RoomBytes = backup.RoomBytes(t.dir.FS, t.dir.Path)
	return r
}

// serveDatabase sends etcd's database and its checksum, as a snapshot has them.
func (t *Takeover) serveDatabase(w http.ResponseWriter, r *http.Request) {
	own := t.report()
	if own.Stage == waiting || r.PathValue("name") != own.databaseName() {
		http.Error(w, "this member does not offer that data", http.StatusConflict)
		return
	}
	if err := t.sendDatabase(w); err != nil {
		// The receiver finds the checksum missing.
		t.dir.Logger.Warn("could not send etcd's database to another member", "remote", r.RemoteAddr, "error", err)
	}
}

func (t *Takeover) sendDatabase(w io.Writer) (err error) {
	file, err := t.dir.FS.Open(t.layout.DB)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	db, err := etcdfile.Open(file, info.Size())
	if err != nil {
		return err
	}
	sum := sha256.New()
	if _, err := io.Copy(io.MultiWriter(sum, w), io.NewSectionReader(file, 0, db.Size())); err != nil {
		return err
	}
	_, err = w.Write(sum.Sum(nil))
	return err
}
