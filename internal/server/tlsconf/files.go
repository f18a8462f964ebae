package tlsconf

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
)

// reporter is where the outcome of a reload goes.
type reporter struct {
	log      *slog.Logger
	failures prometheus.Counter
}

// watched is a value parsed from files, parsed again when they change. It
// compares content rather than times: that costs little beside a handshake,
// and no way of replacing a file can fool it.
type watched[T any] struct {
	reporter
	what  string
	paths []string
	parse func(files [][]byte) (T, error)

	mu      sync.Mutex
	files   [][]byte // what value was parsed from
	value   T
	failure string // the last one reported, so that each is reported once
}

// watch loads the files. It returns nil if no path is set.
func watch[T any](r reporter, what string, parse func([][]byte) (T, error), paths ...string) (*watched[T], error) {
	if strings.Join(paths, "") == "" {
		return nil, nil
	}
	if slices.Contains(paths, "") {
		return nil, fmt.Errorf("%s: only %s is given, and both files are needed", what, strings.Join(paths, ""))
	}
	w := &watched[T]{reporter: r, what: what, paths: paths, parse: parse}
	if _, err := w.reload(); err != nil {
		return nil, err
	}
	return w, nil
}

// current returns the newest value that parsed, or the zero value if w is nil.
func (w *watched[T]) current() (value T) {
	if w == nil {
		return value
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	changed, err := w.reload()
	switch {
	case err == nil:
		w.failure = ""
		if changed {
			w.log.Info("reloaded TLS "+w.what, "files", w.paths)
		}
	case err.Error() != w.failure:
		w.failure = err.Error()
		w.failures.Inc()
		w.log.Warn("cannot reload TLS files; the previous content stays in use", "error", err)
	}
	return w.value
}

func (w *watched[T]) reload() (changed bool, err error) {
	files := make([][]byte, len(w.paths))
	for i, path := range w.paths {
		files[i], err = os.ReadFile(path)
		if err != nil {
			return false, fmt.Errorf("%s: %w", w.what, err)
		}
	}
	if slices.EqualFunc(files, w.files, bytes.Equal) {
		return false, nil
	}
	value, err := w.parse(files)
	if err != nil {
		return false, fmt.Errorf("%s in %s: %w", w.what, strings.Join(w.paths, " and "), err)
	}
	w.files = files
	w.value = value
	return true, nil
}

func parseKeyPair(files [][]byte) (*tls.Certificate, error) {
	pair, err := tls.X509KeyPair(files[0], files[1])
	if err != nil {
		return nil, err
	}
	pair.Leaf, err = x509.ParseCertificate(pair.Certificate[0])
	return &pair, err
}

func parsePool(files [][]byte) (*x509.CertPool, error) {
	blocks := pemBlocks(files[0], "CERTIFICATE")
	if len(blocks) == 0 {
		return nil, errors.New("no PEM certificate found")
	}
	pool := x509.NewCertPool()
	for _, der := range blocks {
		cert, err := x509.ParseCertificate(der)
		if err != nil {
			return nil, err
		}
		pool.AddCert(cert)
	}
	return pool, nil
}

func pemBlocks(data []byte, kind string) (found [][]byte) {
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == kind {
			found = append(found, block.Bytes)
		}
	}
	return found
}
