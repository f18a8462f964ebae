package access_test

import (
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// methods lists every RPC of etcd's API, by the path that gRPC calls it.
func methods() map[string]protoreflect.MethodDescriptor {
	all := map[string]protoreflect.MethodDescriptor{}
	add := func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				m := service.Methods().Get(j)
				all["/"+string(service.FullName())+"/"+string(m.Name())] = m
			}
		}
		return true
	}
	protoregistry.GlobalFiles.RangeFilesByPackage("etcdserverpb", add)
	add(lockpb.File_lock_proto)
	add(lockpb.File_election_proto)
	return all
}

var allMethods = methods()

// call sends one request to any method, streaming or not, and returns the first response.
func (c caller) call(method string, request proto.Message) (proto.Message, error) {
	stream, err := c.conn.NewStream(c.ctx, &grpc.StreamDesc{ServerStreams: true}, method)
	if err != nil {
		return nil, err
	}
	if err := stream.SendMsg(request); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	response := dynamicpb.NewMessage(allMethods[method].Output())
	return response, stream.RecvMsg(response)
}

func TestEveryCallButThreeNeedsAUserAndAdministrationNeedsRoot(t *testing.T) {
	t.Parallel()
	c, _, alice := secured(t, testbed.Options{})
	nobody := anonymous(t, c.Members[0])
	open := strings.Fields("Authenticate AuthStatus Watch")
	forUsers := strings.Fields(`Range RangeStream Put DeleteRange Txn MemberList Status Alarm
		LeaseGrant LeaseRevoke LeaseKeepAlive LeaseTimeToLive LeaseLeases Lock Unlock Campaign Proclaim Leader Observe Resign`)
	if len(allMethods) < 49 {
		t.Fatalf("found only %d methods", len(allMethods))
	}
	for path, m := range allMethods {
		if slices.Contains(open, string(m.Name())) {
			continue
		}
		request := dynamicpb.NewMessage(m.Input())
		expect(t, path+" with no token", errOf(nobody.call(path, request)), errAnonymous)
		expect(t, path+" with a bad token", errOf(nobody.with("stale").call(path, request)), errBadToken)
		if !slices.Contains(forUsers, string(m.Name())) {
			expect(t, path+" as alice", errOf(alice.call(path, request)), errDenied)
		}
	}
	disarm := &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE, Alarm: pb.AlarmType_NOSPACE}
	expect(t, "alice disarms", errOf(alice.call(pb.Maintenance_Alarm_FullMethodName, disarm)), errDenied)
	expect(t, "alice lists alarms", errOf(alice.call(pb.Maintenance_Alarm_FullMethodName, &pb.AlarmRequest{})), nil)
}

func putOp(r *pb.PutRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: r}}
}

func rangeOp(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

func deleteOp(r *pb.DeleteRangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: r}}
}

func txnOp(r *pb.TxnRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: r}}
}

func nested(ops ...*pb.RequestOp) *pb.TxnRequest {
	return &pb.TxnRequest{Success: []*pb.RequestOp{txnOp(&pb.TxnRequest{Success: ops})}}
}

func TestNoRouteReachesAKeyWithoutPermission(t *testing.T) {
	t.Parallel()
	c, root, alice := secured(t, testbed.Options{Size: 3})
	root.permit("alice", authpb.Permission_WRITE, "drop/")
	own, theirs := alice.grantLease(600), root.grantLease(600)
	secret, mine, drop := []byte("secret/k"), []byte("alice/k"), []byte("drop/k")
	root.ok(nil, root.put(string(secret), theirs))
	won, err := root.election.Campaign(root.ctx, &lockpb.CampaignRequest{Name: []byte("secret/vote"), Lease: theirs})
	root.ok(won, err)
	before := won.Header.Revision

	type attempt struct {
		method  string
		request proto.Message
	}
	attempts := map[string]attempt{
		"range":                  {pb.KV_Range_FullMethodName, &pb.RangeRequest{Key: secret}},
		"count past the prefix":  {pb.KV_Range_FullMethodName, &pb.RangeRequest{Key: mine, RangeEnd: []byte{0}, CountOnly: true, Serializable: true}},
		"streamed range":         {pb.KV_RangeStream_FullMethodName, &pb.RangeRequest{Key: secret}},
		"put":                    {pb.KV_Put_FullMethodName, &pb.PutRequest{Key: secret}},
		"put with prev_kv":       {pb.KV_Put_FullMethodName, &pb.PutRequest{Key: drop, PrevKv: true}},
		"put on their lease":     {pb.KV_Put_FullMethodName, &pb.PutRequest{Key: mine, Lease: theirs}},
		"delete":                 {pb.KV_DeleteRange_FullMethodName, &pb.DeleteRangeRequest{Key: secret}},
		"delete with prev_kv":    {pb.KV_DeleteRange_FullMethodName, &pb.DeleteRangeRequest{Key: drop, PrevKv: true}},
		"nested read":            {pb.KV_Txn_FullMethodName, nested(rangeOp(&pb.RangeRequest{Key: secret}))},
		"nested read with a put": {pb.KV_Txn_FullMethodName, nested(putOp(&pb.PutRequest{Key: mine}), rangeOp(&pb.RangeRequest{Key: secret}))},
		"nested compare":         {pb.KV_Txn_FullMethodName, nested(txnOp(&pb.TxnRequest{Compare: []*pb.Compare{{Key: secret}}}))},
		"nested prev_kv":         {pb.KV_Txn_FullMethodName, nested(putOp(&pb.PutRequest{Key: drop, PrevKv: true}))},
		"nested lease":           {pb.KV_Txn_FullMethodName, nested(putOp(&pb.PutRequest{Key: mine, Lease: theirs}))},
		"nested delete":          {pb.KV_Txn_FullMethodName, nested(deleteOp(&pb.DeleteRangeRequest{Key: secret}))},
		"revoke their lease":     {pb.Lease_LeaseRevoke_FullMethodName, &pb.LeaseRevokeRequest{ID: theirs}},
		"renew their lease":      {pb.Lease_LeaseKeepAlive_FullMethodName, &pb.LeaseKeepAliveRequest{ID: theirs}},
		"list their lease":       {pb.Lease_LeaseTimeToLive_FullMethodName, &pb.LeaseTimeToLiveRequest{ID: theirs, Keys: true}},
		"list all leases":        {pb.Lease_LeaseLeases_FullMethodName, &pb.LeaseLeasesRequest{}},
		"lock":                   {lockpb.Lock_Lock_FullMethodName, &lockpb.LockRequest{Name: secret, Lease: own}},
		"lock write-only":        {lockpb.Lock_Lock_FullMethodName, &lockpb.LockRequest{Name: drop, Lease: own}},
		"lock on their lease":    {lockpb.Lock_Lock_FullMethodName, &lockpb.LockRequest{Name: mine, Lease: theirs}},
		"unlock":                 {lockpb.Lock_Unlock_FullMethodName, &lockpb.UnlockRequest{Key: secret}},
		"campaign":               {lockpb.Election_Campaign_FullMethodName, &lockpb.CampaignRequest{Name: won.Leader.Name, Lease: own}},
		"proclaim":               {lockpb.Election_Proclaim_FullMethodName, &lockpb.ProclaimRequest{Leader: won.Leader}},
		"resign":                 {lockpb.Election_Resign_FullMethodName, &lockpb.ResignRequest{Leader: won.Leader}},
		"leader":                 {lockpb.Election_Leader_FullMethodName, &lockpb.LeaderRequest{Name: won.Leader.Name}},
		"observe":                {lockpb.Election_Observe_FullMethodName, &lockpb.LeaderRequest{Name: won.Leader.Name}},
	}
	for _, m := range c.Members { // Followers forward writes, which must keep their caller.
		there := alice.at(m)
		there.ok(nil, there.get(string(mine))) // Now even its serializable answers are current.
		for name, a := range attempts {
			expect(t, name+" on "+m.Name, errOf(there.call(a.method, a.request)), errDenied)
		}
	}
	if r, err := root.kv.Range(root.ctx, &pb.RangeRequest{Key: secret}); err != nil || r.Header.Revision != before {
		t.Errorf("something changed after revision %d: %v, %v", before, r, err)
	}

	follower := alice.at(c.Followers()[0])
	for name, a := range map[string]attempt{
		"put write-only": {pb.KV_Txn_FullMethodName, nested(putOp(&pb.PutRequest{Key: drop, Lease: own}))},
		"lock":           {lockpb.Lock_Lock_FullMethodName, &lockpb.LockRequest{Name: mine, Lease: own}},
		"renew":          {pb.Lease_LeaseKeepAlive_FullMethodName, &pb.LeaseKeepAliveRequest{ID: own}},
		"time to live":   {pb.Lease_LeaseTimeToLive_FullMethodName, &pb.LeaseTimeToLiveRequest{ID: theirs}},
	} {
		expect(t, "allowed: "+name, errOf(follower.call(a.method, a.request)), nil)
	}
}

func TestLeaseExpiresAfterItsOwnerIsDeleted(t *testing.T) {
	t.Parallel()
	_, root, alice := secured(t, testbed.Options{})
	testbed.Eventually(t, "a put to beat its short lease", func() error { return alice.put("alice/k", alice.grantLease(2)) })
	root.ok(root.auth.UserDelete(root.ctx, &pb.AuthUserDeleteRequest{Name: "alice"}))
	root.awaitCount("alice/", 0)
}
