package move_test

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// A step is a moment in a cutover, as the calls to etcd show it.
type step string

const (
	hashing  step = "comparing hashes"
	fencing  step = "before the fence"
	fenced   step = "just after the fence"
	draining step = "draining"
	deciding step = "before the switch"
	switched step = "after the switch"
)

var steps = []step{hashing, fencing, fenced, draining, deciding, switched}

// link carries a follower's calls to each member of etcd. It can be broken, and it
// holds the call that marks a step until a fault has struck.
type link struct {
	t       *testing.T
	urls    []string
	targets []*grpc.ClientConn
	servers []*grpc.Server

	mu      sync.Mutex
	reached step
	stopAt  step
	// stopped is closed when stopAt is reached, and resumed lets the cutover go on.
	stopped, resumed chan struct{}
}

func newLink(t *testing.T, etcd *testbed.Cluster) *link {
	l := &link{t: t, stopped: make(chan struct{}), resumed: make(chan struct{})}
	for _, m := range etcd.Members {
		l.urls = append(l.urls, testbed.URL(t))
		l.targets = append(l.targets, m.Conn())
	}
	l.mend()
	t.Cleanup(l.cut)
	return l
}

func (l *link) mend() {
	for i, url := range l.urls {
		listener := got(net.Listen("tcp", strings.TrimPrefix(url, "http://")))(l.t)
		server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, in grpc.ServerStream) error { return l.relay(in, l.targets[i]) }))
		l.servers = append(l.servers, server)
		go func() { _ = server.Serve(listener) }() // It ends at the cut.
	}
}

func (l *link) cut() {
	for _, server := range l.servers {
		server.Stop()
	}
	l.servers = nil
}

// stopNextAt must be called when the only hashes still to come are a cutover's.
func (l *link) stopNextAt(s step) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopAt = s
}

// forget prepares for another attempt.
func (l *link) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.reached = ""
}

// relay needs no message types, since an empty message keeps its unknown fields.
func (l *link) relay(in grpc.ServerStream, target *grpc.ClientConn) error {
	ctx, cancel := context.WithCancel(in.Context())
	defer cancel()
	method, _ := grpc.MethodFromServerStream(in)
	var first emptypb.Empty
	if err := in.RecvMsg(&first); err != nil {
		return err
	}
	before, after := l.stepsOf(method, &first)
	l.pass(ctx, before)
	out, err := target.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	go func() {
		for m := &first; out.SendMsg(m) == nil; {
			m = new(emptypb.Empty)
			if in.RecvMsg(m) != nil {
				break
			}
		}
		_ = out.CloseSend() // RecvMsg tells of any failure.
	}()
	for {
		var m emptypb.Empty
		err := out.RecvMsg(&m)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		l.pass(ctx, after)
		if err := in.SendMsg(&m); err != nil {
			return err
		}
	}
}

// stepsOf returns the steps, if any, that a request and its answer mark.
func (l *link) stepsOf(method string, request *emptypb.Empty) (before, after step) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var alarm pb.AlarmRequest
	isAlarm := method == pb.Maintenance_Alarm_FullMethodName && proto.Unmarshal(request.ProtoReflect().GetUnknown(), &alarm) == nil
	switch {
	case method == pb.Maintenance_HashKV_FullMethodName && l.reached == deciding:
		return switched, ""
	case method == pb.Maintenance_HashKV_FullMethodName:
		return hashing, ""
	case isAlarm && alarm.Action == pb.AlarmRequest_ACTIVATE:
		return fencing, fenced
	case method == pb.Lease_LeaseLeases_FullMethodName && l.reached == fenced:
		return draining, ""
	case isAlarm && alarm.Action == pb.AlarmRequest_GET && l.reached == draining:
		return "", deciding
	}
	return "", ""
}

func (l *link) pass(ctx context.Context, s step) {
	if s == "" {
		return
	}
	l.mu.Lock()
	l.reached = s
	stops := s == l.stopAt
	if stops {
		l.stopAt = ""
	}
	l.mu.Unlock()
	if stops {
		close(l.stopped)
		select {
		case <-l.resumed:
		case <-ctx.Done():
		}
	}
}
