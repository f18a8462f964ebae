package api

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/version"
	"github.com/tenure-db/tenure/internal/wire"
)

var (
	errNoDowngrade = status.Error(codes.Unimplemented, "etcdserver: Tenure cannot downgrade in place; to move to etcd, save a snapshot and restore it with etcdutl")
	errNoSnapshots = status.Error(codes.Unimplemented, "etcdserver: this server does not make snapshots")
)

type maintenanceService struct {
	*API
	pb.UnsafeMaintenanceServer
}

func (s maintenanceService) Status(context.Context, *pb.StatusRequest) (*pb.StatusResponse, error) {
	view := s.node.View()
	raft := s.node.Status()
	// JSON leaves out a zero, and scripts divide by this field or fail without it.
	inUse := max(view.LogicalBytes(), 1)
	response := &pb.StatusResponse{
		Header:           s.Header(view.KV.Revision()),
		Version:          version.Etcd,
		StorageVersion:   version.Etcd,
		Leader:           raft.Leader,
		RaftIndex:        max(raft.Commit, raft.Applied),
		RaftAppliedIndex: raft.Applied,
		RaftTerm:         raft.Term,
		IsLearner:        raft.Learner,
		// Tools take it that the size in use is a part of the whole, which
		// compression would make untrue.
		DbSize:        max(s.node.Store().DiskBytes(), inUse),
		DbSizeInUse:   inUse,
		DbSizeQuota:   s.opts.QuotaBytes,
		DowngradeInfo: &pb.DowngradeInfo{},
	}
	if raft.Leader == 0 {
		response.Errors = append(response.Errors, rpctypes.ErrNoLeader.Error())
	}
	for _, err := range []error{s.node.DiskShortage(), s.node.StuckSync()} {
		if err != nil {
			response.Errors = append(response.Errors, err.Error())
		}
	}
	for _, alarm := range view.Cluster.ListAlarms(pb.AlarmType_NONE) {
		response.Errors = append(response.Errors, alarm.String())
	}
	return response, nil
}

func (s maintenanceService) Alarm(ctx context.Context, r *pb.AlarmRequest) (*pb.AlarmResponse, error) {
	if r.Action == pb.AlarmRequest_GET {
		// Health checks list alarms, and should not write to the log.
		view, err := s.node.Read(ctx)
		if err != nil {
			return nil, err
		}
		return &pb.AlarmResponse{Header: s.Header(view.KV.Revision()), Alarms: view.Cluster.ListAlarms(r.Alarm)}, nil
	}
	result, err := s.Propose(ctx, wire.Alarm, r)
	if err != nil {
		return nil, err
	}
	response := result.Response.(*pb.AlarmResponse)
	response.Header = s.Header(result.Revision)
	return response, nil
}

// Defragment gives back at once the space that would return by itself. Requests
// are served meanwhile.
func (s maintenanceService) Defragment(ctx context.Context, _ *pb.DefragmentRequest) (*pb.DefragmentResponse, error) {
	compacted := s.node.View().KV.Compacted()
	if _, err := s.AwaitView(ctx, func(v *state.View) bool { return v.KV.Swept() >= compacted }); err != nil {
		return nil, err
	}
	if err := s.node.Store().Reclaim(ctx); err != nil {
		return nil, err
	}
	return &pb.DefragmentResponse{}, nil
}

// Hash hashes the keys and their history. etcd hashes its whole file, which has
// no counterpart here.
func (s maintenanceService) Hash(ctx context.Context, _ *pb.HashRequest) (*pb.HashResponse, error) {
	kv, err := s.HashKV(ctx, &pb.HashKVRequest{})
	if err != nil {
		return nil, err
	}
	return &pb.HashResponse{Header: kv.Header, Hash: kv.Hash}, nil
}

func (s maintenanceService) HashKV(ctx context.Context, r *pb.HashKVRequest) (*pb.HashKVResponse, error) {
	view := s.node.View()
	for {
		hash, err := view.KV.HashKV(r.Revision)
		if err == nil {
			return &pb.HashKVResponse{Header: s.Header(view.KV.Revision()), Hash: hash.Sum, HashRevision: hash.Revision, CompactRevision: hash.Compacted}, nil
		}
		if errors.Is(err, mvcc.ErrStale) {
			view, err = s.ViewAfter(ctx, view)
		}
		if err != nil {
			return nil, err
		}
	}
}

func (s maintenanceService) Snapshot(_ *pb.SnapshotRequest, client pb.Maintenance_SnapshotServer) error {
	if s.opts.Snapshotter == nil {
		return errNoSnapshots
	}
	return callOf(client.Context()).sendSnapshot(client.Send)
}

func (s maintenanceService) MoveLeader(ctx context.Context, r *pb.MoveLeaderRequest) (*pb.MoveLeaderResponse, error) {
	return &pb.MoveLeaderResponse{}, s.node.MoveLeader(ctx, r.TargetID)
}

func (maintenanceService) Downgrade(context.Context, *pb.DowngradeRequest) (*pb.DowngradeResponse, error) {
	return nil, errNoDowngrade
}
