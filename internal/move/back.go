package move

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
)

const (
	// A round of the replay ends after roundTime, to let more writes through.
	roundTime = 200 * time.Millisecond
	// The replay must gain a tenth of its lag in each convergeTime.
	convergeTime = 10 * time.Second
	// comparedKeys is how many keys must match before anything is written to etcd.
	comparedKeys = 500
)

const (
	startAgain = "restore etcd from a newer snapshot, and run `tenure move back` again"
	orPause    = "run `tenure move back --pause`, which holds writes while you take a snapshot and restore it"
)

// goBack brings an etcd level and hands over to it. Until the last step only the
// leader knows of that etcd, so a failure costs nothing but its restore.
func (l *Leader) goBack(ctx context.Context, view *state.View) error {
	defer l.locked(func() { l.kept = nil })
	r := &replay{Leader: l, move: view.Move, etcd: l.member.Source(view.Move)}
	if err := r.awaitEtcd(ctx); err != nil {
		return err
	}
	if err := r.adopt(ctx); err != nil {
		return err
	}
	if r.move.Mode != state.Frozen {
		if err := r.converge(ctx); err != nil {
			return err
		}
		if err := r.verify(ctx); err != nil {
			return err
		}
		if err := r.converge(ctx); err != nil {
			return err
		}
		if err := l.step(ctx, r.move, state.Step{Action: state.StepFreeze}); err != nil {
			return err
		}
		r.move = l.member.View().Move
	}
	return r.handOver(ctx)
}

// awaitEtcd lets the operator ask first and start etcd afterwards, so that its
// leases are renewed from its first moment.
func (r *replay) awaitEtcd(ctx context.Context) error {
	defer r.setProblem("waiting for etcd", nil)
	for {
		condition, err := r.inspect(ctx, r.move)
		switch {
		case err == nil && condition.Header.GetClusterId() == r.member.View().Cluster.ID:
			return errors.New("--to names this cluster itself")
		case err == nil && condition.Server != Etcd:
			return errors.New("--to names a Tenure cluster; to hand over to Tenure, start that with --follow, and run `tenure move cutover` there")
		case err == nil:
			r.clusterID = condition.Header.GetClusterId()
			r.at = condition.Header.GetRevision()
			if len(condition.Alarms) > 0 {
				return errors.New("that etcd has alarms; the old source cannot be used again, so restore a fresh one from a snapshot of this cluster")
			}
			return nil
		case r.member.View().Move.Epoch != r.move.Epoch:
			return state.ErrOvertaken
		case r.member.Now().After(r.move.Asked.By) || r.move.Mode == state.Frozen:
			return fmt.Errorf("etcd did not answer in time: %w", err)
		}
		r.setProblem("waiting for etcd", fmt.Errorf("waiting for etcd: %w", err))
		if err := r.member.Sleep(ctx, 2*idleInterval); err != nil {
			return err
		}
	}
}

// adopt makes sure that etcd holds an earlier state of this cluster, before anything
// is written to it, and starts to renew its leases.
func (r *replay) adopt(ctx context.Context) error {
	view := r.member.View()
	if r.at < view.KV.Compacted() {
		return fmt.Errorf("etcd is at revision %d, and this cluster is compacted at %d; %s", r.at, view.KV.Compacted(), startAgain)
	}
	limited, cancel := r.member.WithTimeout(ctx, 2*callTimeout)
	defer cancel()
	request := &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}, Revision: r.at, Limit: comparedKeys, KeysOnly: true}
	theirs, err := r.etcd.Call(limited, request)
	if err != nil {
		return err
	}
	if ours, err := view.KV.Range(request); err != nil || !sameKeys(ours, theirs.(*pb.RangeResponse)) {
		return fmt.Errorf("etcd's revision %d is not this cluster's: it holds other data, or a client or an expiry has changed it; %s", r.at, startAgain)
	}
	list, err := r.etcd.Call(limited, &pb.LeaseLeasesRequest{})
	if err != nil {
		return err
	}
	r.locked(func() {
		r.kept = map[int64]time.Time{}
		for _, listed := range list.(*pb.LeaseLeasesResponse).Leases {
			r.kept[listed.ID] = time.Time{}
		}
	})
	if r.move.AskedTerm == r.term {
		return nil
	}
	// The last leader may have a transaction on its way.
	if err := r.member.Sleep(ctx, replayTimeout); err != nil {
		return err
	}
	return r.locate(ctx)
}

func sameKeys(a, b *pb.RangeResponse) bool {
	return a.Count == b.Count && slices.EqualFunc(a.Kvs, b.Kvs, func(a, b *mvccpb.KeyValue) bool {
		return bytes.Equal(a.Key, b.Key) && a.ModRevision == b.ModRevision && a.Version == b.Version
	})
}

// converge replays until one round brings etcd level. While it is behind, clients
// may make one revision for each two that are replayed.
func (r *replay) converge(ctx context.Context) error {
	lag := func() int64 { return r.member.View().KV.Revision() - r.at }
	judgedAt := r.member.Now()
	judgedLag := lag()
	ceiling := r.member.View().KV.Revision()
	for {
		from := r.at
		level, err := r.round(ctx)
		if err != nil || level && r.member.View().Move.Ceiling == 0 {
			return err
		}
		if level {
			return r.step(ctx, r.move, state.Step{Action: state.StepPace})
		}
		now := r.member.Now()
		if now.After(r.move.Asked.By) {
			return fmt.Errorf("etcd was still %d revisions behind when the time was up; %s", lag(), orPause)
		}
		if now.Sub(judgedAt) >= convergeTime {
			if lag() > judgedLag-judgedLag/10 && r.move.Mode == state.Leaving {
				return fmt.Errorf("etcd cannot catch up, even with writes slowed: it is %d revisions behind, and was %d; %s", lag(), judgedLag, orPause)
			}
			judgedAt = now
			judgedLag = lag()
		}
		ceiling += (r.at - from + 1) / 2
		if err := r.step(ctx, r.move, state.Step{Action: state.StepPace, Revision: ceiling}); err != nil {
			return err
		}
	}
}

// verify does the slow checks, while writes go on.
func (r *replay) verify(ctx context.Context) error {
	snapshot, err := r.etcd.Snapshot(ctx)
	if err != nil {
		return err
	}
	theirs := authOf(snapshot)
	if err := snapshot.Close(); err != nil {
		return err
	}
	if ours := r.member.View().Auth.Export(); !sameAuth(&ours, theirs) {
		return fmt.Errorf("users or roles have changed since the snapshot; %s", startAgain)
	}
	// Clients may compact meanwhile, which the next round passes on.
	for range hashAttempts {
		revision, agree, err := r.compareOnce(ctx, r.move)
		switch {
		case errors.Is(err, errCompactedApart):
			if _, err := r.round(ctx); err != nil {
				return err
			}
		case err == nil && !agree:
			return fmt.Errorf("etcd's hash differs from this cluster's at revision %d; %s", revision, startAgain)
		default:
			return err
		}
	}
	return errCompactedApart
}

func sameAuth(a, b *auth.Backup) bool {
	sameUser := func(a, b *authpb.User) bool {
		return bytes.Equal(a.Name, b.Name) && bytes.Equal(a.Password, b.Password) && slices.Equal(a.Roles, b.Roles)
	}
	sameRole := func(a, b *authpb.Role) bool { return proto.Equal(a, b) }
	return a.Enabled == b.Enabled && slices.EqualFunc(a.Users, b.Users, sameUser) && slices.EqualFunc(a.Roles, b.Roles, sameRole)
}

// handOver runs while this cluster is frozen, so each lease gets its whole TTL on
// etcd after the last renewal that was acknowledged here.
func (r *replay) handOver(ctx context.Context) error {
	limited, cancel := r.member.WithTimeout(ctx, pauseTimeout)
	defer cancel()
	for level := false; !level; {
		var err error
		level, err = r.round(limited)
		if err != nil {
			return err
		}
	}
	view := r.member.View()
	leases := slices.Collect(view.Leases.All())
	ids := make([]int64, len(leases))
	for i, l := range leases {
		ids[i] = l.ID
	}
	ttls, err := r.etcd.Renew(limited, ids)
	if err != nil {
		return fmt.Errorf("cannot renew etcd's leases: %w", err)
	}
	for i, l := range leases {
		if ttls[i] < l.TTL() {
			return fmt.Errorf("the lease %x has expired on etcd, or has a shorter TTL there; %s", l.ID, startAgain)
		}
	}
	if err := r.locate(limited); err != nil {
		return err
	}
	if err := r.step(ctx, r.move, state.Step{Action: state.StepHandOver, Revision: r.at, ClusterID: r.clusterID}); err != nil {
		return err
	}
	r.options.Logger.Info("this cluster has handed over to etcd, and follows it", "revision", r.at)
	return nil
}

// keepLeases renews each of etcd's leases after a third of its TTL. An expiry there
// would make a revision that this cluster lacks.
func (l *Leader) keepLeases(ctx context.Context, view *state.View) error {
	now := l.member.Now()
	var due []int64
	l.locked(func() {
		for id, at := range l.kept {
			if !at.After(now) {
				due = append(due, id)
			}
		}
	})
	if len(due) == 0 {
		return nil
	}
	// The shortest go first. A lease that has ended here counts as the shortest of all.
	slices.SortFunc(due, func(a, b int64) int {
		first, _ := view.Leases.Get(a)
		second, _ := view.Leases.Get(b)
		return cmp.Or(cmp.Compare(first.TTLMicros, second.TTLMicros), cmp.Compare(a, b))
	})
	due, _ = cut(due, maxAsked)
	ctx, cancel := l.member.WithTimeout(ctx, callTimeout)
	defer cancel()
	ttls, err := l.member.Source(view.Move).Renew(ctx, due)
	l.locked(func() {
		for i, ttl := range ttls {
			if _, kept := l.kept[due[i]]; kept && ttl > 0 {
				l.kept[due[i]] = now.Add(time.Duration(ttl) * time.Second / 3)
			} else {
				delete(l.kept, due[i])
			}
		}
	})
	return err
}

// keptIDs returns the leases that etcd has, in order.
func (l *Leader) keptIDs() (ids []int64) {
	l.locked(func() { ids = slices.Sorted(maps.Keys(l.kept)) })
	return ids
}
