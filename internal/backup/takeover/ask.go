package takeover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/node/peer"
	"github.com/tenure-db/tenure/internal/state/member"
)

const (
	// askTimeout covers a connection with TLS and one question, over a long link.
	askTimeout = 5 * time.Second
	// stallTimeout ends a download in which no piece arrives.
	stallTimeout   = time.Minute
	pieceBytes     = 256 << 10
	maxReportBytes = 1 << 20
)

var (
	errNotAsked    = errors.New("not asked yet")
	errNoReport    = errors.New("it answers, but not as a Tenure member that waits; most likely it still runs etcd")
	errNotImported = errors.New("it runs Tenure without having taken etcd's data; stop it, and check its --data-dir")
	errDownload    = errors.New("the download failed")
)

// look asks every other member of a cluster for its report. The view's own
// cluster may be newer, and list members that were not asked.
func (t *Takeover) look(ctx context.Context, cluster *member.Cluster) view {
	own := t.report()
	v := view{cluster: cluster, reports: map[uint64]report{own.Member: own}, failures: map[uint64]error{}}
	var running *member.Cluster
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, m := range v.awaited() {
		if m.ID == own.Member {
			continue
		}
		asking.Go(func() {
			r, err := t.ask(ctx, m)
			var theirs *member.Cluster
			if errors.Is(err, errNoReport) {
				theirs = t.askRunning(ctx, m)
			}
			mu.Lock()
			defer mu.Unlock()
			switch {
			case err == nil:
				v.reports[m.ID] = r
			case theirs == nil:
				v.failures[m.ID] = err
			case theirs.ID != cluster.ID:
				v.failures[m.ID] = fmt.Errorf("it runs Tenure in another cluster, %x", theirs.ID)
			case own.Stage != imported && awaitsFirstStart(theirs, own.Member):
				v.failures[m.ID] = errNotImported
			default:
				running = theirs
			}
		})
	}
	asking.Wait()
	if running != nil {
		return view{cluster: running, serving: true}
	}
	for _, r := range v.reports {
		if r.Committed > t.clusterIndex {
			v.cluster = r.Cluster
			t.clusterIndex = r.Committed
		}
	}
	return v
}

// awaitsFirstStart reports whether a running cluster has a member that it has never
// met. One that came of a takeover knows every disk, so this one was founded empty.
func awaitsFirstStart(c *member.Cluster, id uint64) bool {
	m, listed := c.Get(id)
	return listed && m.DiskID == 0
}

// ask tries a member's URLs in turn.
func (t *Takeover) ask(ctx context.Context, m member.Member) (report, error) {
	failures := []error{}
	for _, peerURL := range m.PeerURLs {
		r, err := askAt(ctx, t.dial, peerURL)
		if err == nil && (r.Cluster == nil || r.Cluster.ID != t.own.Cluster.ID || r.Member != m.ID) {
			err = fmt.Errorf("another member, %x, answers at %s", r.Member, peerURL)
		}
		if err == nil {
			return r, nil
		}
		failures = append(failures, err)
	}
	if len(failures) == 0 {
		return report{}, errors.New("it has no peer URL")
	}
	return report{}, errors.Join(failures...)
}

func askAt(ctx context.Context, dial peer.Dialer, peerURL string) (r report, err error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	body, err := get(ctx, dial, peerURL, reportPath)
	if err != nil {
		return r, err
	}
	defer func() { _ = body.Close() }()
	if json.NewDecoder(io.LimitReader(body, maxReportBytes)).Decode(&r) != nil {
		return r, errNoReport
	}
	return r, nil
}

// askRunning returns the cluster in which a member runs Tenure's raft, or nil.
func (t *Takeover) askRunning(ctx context.Context, m member.Member) *member.Cluster {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	answer, err := peer.Ask(ctx, t.dial, m.PeerURLs, 0)
	if err != nil {
		return nil
	}
	cluster, _ := member.Unmarshal(answer.Cluster) // It is nil if the answer is invalid.
	return cluster
}

// get fetches a path from a peer URL, over a connection of its own.
func get(ctx context.Context, dial peer.Dialer, peerURL, path string) (io.ReadCloser, error) {
	// The scheme is plain whatever the URL's, since the dialer does TLS.
	host := "localhost"
	if u, err := url.Parse(peerURL); err == nil && u.Host != "" {
		host = u.Host
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, (&url.URL{Scheme: "http", Host: host}).String()+path, nil)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return dial(ctx, peerURL) },
		DisableKeepAlives: true,
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	_ = response.Body.Close()
	if response.StatusCode == http.StatusNotFound {
		return nil, errNoReport
	}
	return nil, fmt.Errorf("%s answers HTTP %d", peerURL, response.StatusCode)
}

// download copies a member's database into an empty file, and opens it.
func (t *Takeover) download(ctx context.Context, from report, file vfs.File) (*etcdfile.DB, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := time.AfterFunc(stallTimeout, func() { cancel(errors.New("it stood still")) })
	defer stalled.Stop()

	m, _ := from.Cluster.Get(from.Member)
	// A URL that accepts connections and never answers must not use up the wait.
	working := slices.IndexFunc(m.PeerURLs, func(peerURL string) bool {
		_, err := askAt(ctx, t.dial, peerURL)
		return err == nil
	})
	if working < 0 {
		return nil, fmt.Errorf("%w: the member no longer answers", errDownload)
	}
	body, err := get(ctx, t.dial, m.PeerURLs[working], databasePath+from.databaseName())
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errDownload, err)
	}
	defer func() { _ = body.Close() }()
	var size int64
	for err == nil {
		var copied int64
		copied, err = io.CopyN(file, body, pieceBytes)
		size += copied
		stalled.Reset(stallTimeout)
	}
	var db *etcdfile.DB
	if errors.Is(err, io.EOF) {
		db, err = etcdfile.Open(file, size)
	}
	if err == nil {
		err = db.Verify()
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errDownload, err)
	}
	return db, nil
}
