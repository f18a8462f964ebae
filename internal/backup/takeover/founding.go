package takeover

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/tenure-db/tenure/internal/node/peer"
)

// probePath is where etcd's members, and no others, tell each other that they are up.
const probePath = "/raft/probing"

// CheckFounding is for a member with no data that is about to found a cluster with
// others, given by name with their peer URLs. It fails if any of them runs etcd, or
// waits with etcd's data. The new cluster would have the old one's IDs and no keys.
func CheckFounding(ctx context.Context, dial peer.Dialer, others map[string][]string) error {
	var holders []string
	var mu sync.Mutex
	var asking sync.WaitGroup
	for name, urls := range others {
		for _, url := range urls {
			asking.Go(func() {
				if hasEtcdData(ctx, dial, url) {
					mu.Lock()
					defer mu.Unlock()
					holders = append(holders, name)
				}
			})
		}
	}
	asking.Wait()
	if len(holders) == 0 {
		return nil
	}
	slices.Sort(holders)
	return fmt.Errorf("the data directory is empty, but the cluster in --initial-cluster exists: etcd's data is on %s. "+
		"Give --data-dir the directory that etcd used here. If that is lost, run `etcdctl member remove` for this member while the others run etcd, "+
		"change them to Tenure, and then start this one with --join", strings.Join(slices.Compact(holders), " and "))
}

func hasEtcdData(ctx context.Context, dial peer.Dialer, peerURL string) bool {
	if r, err := askAt(ctx, dial, peerURL); err == nil {
		return r.Cluster != nil
	}
	body, err := get(ctx, dial, peerURL, probePath)
	if err != nil {
		return false
	}
	defer func() { _ = body.Close() }()
	var probe struct{ OK bool }
	return json.NewDecoder(io.LimitReader(body, maxReportBytes)).Decode(&probe) == nil && probe.OK
}
