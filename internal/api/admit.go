package api

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

// admit makes the checks that come before any call, and sets its caller. A
// stream has no request yet.
func (c *call) admit(request any) (err error) {
	s := c.api.node.Status()
	if s.Learner && !learnerServes(c.method.name, request) {
		return rpctypes.ErrGRPCNotSupportedForLearner
	}
	if s.Leader == 0 && requiresLeader(&c.ctx) {
		return rpctypes.ErrGRPCNoLeader
	}
	c.caller, err = c.api.access.admit(&c.ctx, c.method.name, &c.token, request)
	return err
}

func learnerServes(method string, request any) bool {
	if r, ok := request.(*pb.RangeRequest); ok {
		return r.Serializable
	}
	return method == pb.Maintenance_Status_FullMethodName || method == pb.Maintenance_Snapshot_FullMethodName
}

func requiresLeader(ctx context.Context) bool {
	return slices.Contains(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey), rpctypes.MetadataHasLeader)
}
