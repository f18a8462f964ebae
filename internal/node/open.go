package node

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/address"
	"github.com/tenure-db/tenure/internal/node/peer"
	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/storage/journal"
	"github.com/tenure-db/tenure/internal/storage/pebblestore"
	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// askTimeout is how long a starting member waits for another to answer. It
	// covers the four round trips of a connection with TLS, at 500 ms each.
	askTimeout = 3 * time.Second
	// joinTimeout allows for a member that has not yet applied the addition.
	joinTimeout = 5 * time.Second
)

// openData opens the log and the state, creating them on the first start.
func (n *Node) openData(ctx context.Context) (_ *replica.Applier, err error) {
	dir := n.cfg.Dir
	caches := n.cfg.caches()
	var founded *member.Cluster
	var known bool
	n.id, known = dir.Identity()
	if !known {
		founded, err = n.findIdentity(ctx)
		if err != nil {
			return nil, err
		}
	}
	options := pebblestore.Options{
		FS: dir.StateFS(), CacheBytes: caches.blocks, Logger: n.logger, MustExist: known,
		OnFatal: n.halt, GiveUp: n.ctx.Done(), ReserveBytes: n.measureDisk(dir.StatePath()).reserve,
	}
	n.store, err = pebblestore.Open(dir.StatePath(), options)
	if err != nil {
		return nil, err
	}
	format := n.foundingFormat(founded)
	if founded != nil {
		founded.Format = format
		if err := state.Bootstrap(n.store, founded); err != nil {
			return nil, err
		}
	}
	if !known {
		if err := dir.Init(n.id, format); err != nil {
			return nil, err
		}
	}
	applier, err := n.recoverState()
	if errors.Is(err, journal.ErrDamaged) && n.cfg.ForceNewCluster {
		applier, err = n.salvage(err)
	}
	if err != nil {
		return nil, err
	}
	if n.cfg.ForceNewCluster {
		n.logger.Warn("forcing a new cluster of this member alone; remove --force-new-cluster before adding others")
		if err := applier.ForceNewCluster(n.log, n.id.MemberID); err != nil {
			return nil, fmt.Errorf("force a new cluster: %w", err)
		}
	}
	return applier, n.followFormat(applier.View().Cluster.Format)
}

func (n *Node) logOptions() journal.Options {
	dir := n.cfg.Dir
	return journal.Options{FS: dir.LogFS(), Dir: dir.LogPath(), Format2: dir.Format() >= wire.Format2, AwaitSpace: n.awaitLogSpace}
}

// recoverState opens the log, and brings the state up to date with it.
func (n *Node) recoverState() (applier *replica.Applier, err error) {
	n.log, err = raftlog.Open(n.logOptions(), n.cfg.caches().logTail)
	if err != nil {
		return nil, fmt.Errorf("open the raft log in %s: %w", n.cfg.Dir.LogPath(), err)
	}
	applier, err = replica.Recover(n.log, n.store, state.Options{CacheBytes: n.cfg.caches().values}, n.origin)
	if err != nil {
		return nil, fmt.Errorf("load %s and %s: %w", n.cfg.Dir.StatePath(), n.cfg.Dir.LogPath(), err)
	}
	return applier, nil
}

func (n *Node) closeDisks() (err error) {
	if n.log != nil {
		err = n.log.Close()
	}
	if n.store != nil {
		err = errors.Join(err, n.store.Close())
	}
	return err
}

// findIdentity works out who a member with no data is. It returns the cluster
// that the member founds, or nil if it joins one and awaits a snapshot.
func (n *Node) findIdentity(ctx context.Context) (founded *member.Cluster, err error) {
	if n.cfg.Admitted != (datadir.Identity{}) {
		n.id = n.cfg.Admitted
		return nil, nil
	}
	var cluster *member.Cluster
	if n.cfg.Join {
		cluster, err = n.awaitAddition(ctx)
	} else {
		cluster, err = member.Initial(n.cfg.ClusterToken, n.cfg.InitialCluster)
		founded = cluster
	}
	if err != nil {
		return nil, err
	}
	self, listed := n.findSelf(ctx, cluster)
	if !listed {
		return nil, fmt.Errorf("--initial-cluster has no member with this one's peer URLs %q", n.cfg.PeerURLs)
	}
	n.id = datadir.Identity{ClusterID: cluster.ID, MemberID: self.ID, DiskID: datadir.NewDiskID()}

	// The handshake would refuse a wiped member too, but only after it had
	// written a data directory.
	accounts := []*member.Cluster{cluster}
	if founded != nil {
		accounts, err = n.askFounders(ctx)
	}
	if err != nil {
		return nil, err
	}
	for _, c := range accounts {
		if m, _ := c.Get(self.ID); c.ID == cluster.ID && m.DiskID != 0 {
			return nil, n.mustRejoin(fmt.Errorf("member %s has already been bootstrapped, but its data directory is empty", n.cfg.Name))
		}
	}
	return founded, nil
}

// askFounders is askOthers for a member that is about to found their cluster.
func (n *Node) askFounders(ctx context.Context) (accounts []*member.Cluster, refusal error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	var checking sync.WaitGroup
	if n.cfg.CheckFounding != nil {
		checking.Go(func() { refusal = n.cfg.CheckFounding(ctx) })
	}
	accounts, _ = n.askOthers(ctx, askTimeout) // The others may start later.
	checking.Wait()
	return accounts, refusal
}

// findSelf knows this member by its peer URLs, however they are spelled. They may
// be those of its settings, or those that the initial cluster has for its name.
func (n *Node) findSelf(ctx context.Context, c *member.Cluster) (member.Member, bool) {
	for _, m := range c.Members {
		if address.SameSet(m.PeerURLs, n.cfg.PeerURLs) || address.SameSet(m.PeerURLs, n.cfg.InitialCluster[n.cfg.Name]) {
			return m, true
		}
	}
	// DNS may be stale, so it can only lead to a place that nobody has taken.
	for _, m := range c.Members {
		if m.Started() {
			continue
		}
		if same, _ := address.Match(ctx, nil, m.PeerURLs, n.cfg.PeerURLs); same {
			return m, true
		}
	}
	return member.Member{}, false
}

// awaitAddition returns the running cluster once it lists this member.
func (n *Node) awaitAddition(ctx context.Context) (*member.Cluster, error) {
	for began := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		accounts, err := n.askOthers(ctx, joinTimeout)
		for _, c := range accounts {
			if _, listed := n.findSelf(ctx, c); listed {
				return c, nil
			}
		}
		_, unresolved := errors.AsType[*net.DNSError](err)
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case time.Since(began) < joinTimeout:
		case unresolved && len(accounts) == 0 && time.Since(began) < address.DNSPatience:
			n.logger.Warn("waiting for DNS", "error", err)
			time.Sleep(time.Second)
		case len(accounts) > 0:
			return nil, fmt.Errorf("the cluster has no member with the peer URLs %q: run `etcdctl member add` first", n.cfg.PeerURLs)
		default:
			return nil, errors.Join(errors.New("cannot join: no other Tenure member in --initial-cluster answers "+
				"(Tenure cannot join a cluster of etcd members)"), err)
		}
	}
}

// askOthers returns the membership according to each of the other initial
// members that answers, the most up to date first.
func (n *Node) askOthers(ctx context.Context, timeout time.Duration) (accounts []*member.Cluster, failures error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var mu sync.Mutex
	var asking sync.WaitGroup
	var newest uint64
	for name, urls := range n.cfg.InitialCluster {
		if name == n.cfg.Name {
			continue
		}
		asking.Go(func() {
			var c *member.Cluster
			report, err := peer.Ask(ctx, n.cfg.DialPeer, urls, 0)
			if err == nil {
				c, err = member.Unmarshal(report.Cluster)
			}
			mu.Lock()
			defer mu.Unlock()
			switch {
			case err != nil:
				failures = errors.Join(failures, fmt.Errorf("%s: %w", name, err))
			case report.Applied > newest:
				accounts = slices.Insert(accounts, 0, c)
				newest = report.Applied
			default:
				accounts = append(accounts, c)
			}
		})
	}
	asking.Wait()
	return accounts, failures
}
