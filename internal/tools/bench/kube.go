package bench

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tenure-db/tenure/internal/tools/load"
)

const (
	kubeClients     = 16
	kubeObjectBytes = 4 << 10
	kubeLists       = 5
)

// kubeLoad is the ConfigMaps of one run. Each is named by its number.
type kubeLoad struct {
	*run
	server *apiServer
	began  time.Time
	// sent holds when each object's latest write was sent, counted from began.
	sent []atomic.Int64
}

// kube measures what a user of Kubernetes feels, and what that costs the store.
func (r *run) kube(ctx context.Context) ([]figure, error) {
	server, err := r.newAPIServer()
	if err != nil {
		return nil, err
	}
	defer server.kill()
	if err := server.start(ctx); err != nil {
		return nil, err
	}
	k := &kubeLoad{run: r, server: server, began: time.Now(), sent: make([]atomic.Int64, r.scaled(50_000))}
	var all []figure
	for _, step := range []func(context.Context) ([]figure, error){k.writeAndWatch, k.listAll, k.restartServer} {
		figures, err := step(ctx)
		if err != nil {
			return nil, err
		}
		all = append(all, figures...)
	}
	resident, peak, err := r.memory()
	return append(all,
		figure{"store's resident at the end, MiB", mebibytes(resident)},
		figure{"store's peak resident, MiB", mebibytes(peak)},
		figure{"store's disk, MiB", mebibytes(r.cluster.Members[0].DiskBytes())},
	), err
}

// writeAndWatch creates every object and then updates it, while one watcher hears of it all.
func (k *kubeLoad) writeAndWatch(ctx context.Context) ([]figure, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	empty, err := k.server.call(ctx, http.MethodGet, configMapsPath, nil)
	if err != nil {
		return nil, err
	}
	version := string(field(unwrap(empty), fieldMetadata, fieldListVersion))
	var delivery histogram
	var watcher errgroup.Group
	watcher.Go(func() error { return k.follow(ctx, version, &delivery) })

	creates, errCreate := k.writeAll(ctx, "create", http.MethodPost, func(string) string { return configMapsPath })
	updates, errUpdate := k.writeAll(ctx, "update", http.MethodPut, func(name string) string { return configMapsPath + "/" + name })
	if err := errors.Join(errCreate, errUpdate); err != nil {
		cancel()
		return nil, errors.Join(err, watcher.Wait())
	}
	defer time.AfterFunc(patience, cancel).Stop()
	err = watcher.Wait()
	return slices.Concat(creates, updates, []figure{
		{"watch: " + figureP50, millis(delivery.quantile(0.5))},
		{"watch: " + figureP99, millis(delivery.quantile(0.99))},
	}), err
}

func (k *kubeLoad) writeAll(ctx context.Context, verb, method string, path func(name string) string) ([]figure, error) {
	write := func(ctx context.Context, i int) error {
		name := strconv.Itoa(i)
		body := configMap(name, base64.StdEncoding.AppendEncode(nil, load.Noise(kubeObjectBytes/4*3)))
		k.sent[i].Store(int64(time.Since(k.began)))
		_, err := k.server.call(ctx, method, path(name), body)
		return err
	}
	g := newGenerator(ctx)
	defer g.stop()
	t, err := k.window(g, func() error {
		return forEach(ctx, kubeClients, len(k.sent), func(ctx context.Context, _, i int) error { return g.timed(ctx, i, write, time.Now()) })
	})
	return []figure{
		{verb + ": " + figureRate, t.rate()},
		{verb + ": " + figureP50, millis(t.latency.quantile(0.5))},
		{verb + ": " + figureP99, t.p99()},
		{verb + ": store's " + figureCPU, t.cpuMicrosPerOperation()},
		{verb + ": store's " + figureDisk, t.diskBytesPerOperation()},
	}, err
}

// follow hears of both writes to each object, and times each from when it was sent. The
// API server ends a watch that falls a little behind, so it resumes as a controller does.
func (k *kubeLoad) follow(ctx context.Context, version string, delivery *histogram) error {
	left := 2 * len(k.sent)
	hear := func(object []byte) (more bool, err error) {
		i, err := strconv.Atoi(string(field(object, fieldMetadata, fieldName)))
		if err != nil || i < 0 || i >= len(k.sent) {
			return false, fmt.Errorf("the watch gave %.200q", object)
		}
		delivery.add(time.Since(k.began) - time.Duration(k.sent[i].Load()))
		version = string(field(object, fieldMetadata, fieldObjectVersion))
		left--
		return left > 0, nil
	}
	for left > 0 {
		if err := k.server.watch(ctx, version, hear); err != nil {
			return fmt.Errorf("watching, with %d events to go: %w", left, err)
		}
	}
	return nil
}

func (k *kubeLoad) listAll(ctx context.Context) ([]figure, error) {
	g := newGenerator(ctx)
	defer g.stop()
	t, err := k.window(g, func() error {
		return forEach(ctx, 1, kubeLists, func(ctx context.Context, _, i int) error { return g.timed(ctx, i, k.listOnce, time.Now()) })
	})
	return []figure{
		{"list: time for all objects, ms", millis(t.latency.quantile(0.5))},
		{"list: store's CPU, ms", t.cpuMicrosPerOperation() / 1000},
	}, err
}

// listOnce reads every object in pages, as kubectl does.
func (k *kubeLoad) listOnce(ctx context.Context, _ int) error {
	query := url.Values{"limit": {strconv.Itoa(pageKeys)}}
	listed := 0
	for {
		body, err := k.server.call(ctx, http.MethodGet, configMapsPath+"?"+query.Encode(), nil)
		if err != nil {
			return err
		}
		page := unwrap(body)
		eachField(page, fieldItems, func([]byte) { listed++ })
		next := field(page, fieldMetadata, fieldContinue)
		if len(next) == 0 {
			break
		}
		query.Set("continue", string(next))
	}
	if listed != len(k.sent) {
		return fmt.Errorf("a list has %d objects, want %d", listed, len(k.sent))
	}
	return nil
}

// restartServer times the one list that the API server cannot answer from its cache:
// the one that fills it.
func (k *kubeLoad) restartServer(ctx context.Context) ([]figure, error) {
	k.server.kill()
	before, errBefore := k.cpu()
	began := time.Now()
	err := k.server.start(ctx)
	took := time.Since(began)
	after, errAfter := k.cpu()
	return []figure{
		{"API server's restart: time, s", took.Seconds()},
		{"API server's restart: store's CPU, ms", millis(after - before)},
	}, errors.Join(errBefore, err, errAfter)
}
