package api

import (
	"cmp"
	"context"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/api/backend"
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
	c.identity.User = cmp.Or(c.caller.User, c.identity.User)
	c.nameByCertificate() // The method's rule may not have asked who calls.
	return err
}

// nameByCertificate gives the call's record the user that its certificate stands
// for, unless it has one already.
func (c *call) nameByCertificate() {
	if c.identity.User == "" && !c.token.presented && c.api.access.certNames {
		c.identity.User = certificateName(&c.ctx)
	}
}

func learnerServes(method string, request any) bool {
	if r, ok := request.(*pb.RangeRequest); ok {
		return r.Serializable
	}
	if strings.HasPrefix(method, adminpb.MethodPrefix) {
		return true
	}
	return method == pb.Maintenance_Status_FullMethodName || method == pb.Maintenance_Snapshot_FullMethodName
}

func requiresLeader(ctx context.Context) bool {
	return slices.Contains(backend.Metadata(ctx)[rpctypes.MetadataRequireLeaderKey], rpctypes.MetadataHasLeader)
}
