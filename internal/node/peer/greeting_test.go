package peer

import (
	"errors"
	"net/http"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

func TestRemovedOrWipedMemberIsToldToStop(t *testing.T) {
	for want, known := range map[error]*member.Cluster{
		ErrRemoved: {ID: clusterID, Format: wire.Format2, Removed: []uint64{1}},
		ErrWiped:   {ID: clusterID, Format: wire.Format2, Members: []member.Member{{ID: 1, DiskID: 99}}},
	} {
		newest := func(c *Config) { c.Self.Format = wire.Format2 }
		a, b := newEnd(t, 1, newest), newEnd(t, 2, newest)
		b.SetCluster(known)
		raised := clusterOf(a, b)
		raised.Format = wire.Format2
		a.SetCluster(raised)
		if got := await(t, a.refusals); !errors.Is(got, want) || a.Connected(2) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

// grpcServer returns the URL of a server that ends every stream with err.
func grpcServer(t *testing.T, err error) string {
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { return err }))
	listener := listen(t)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return urlOf(listener)
}

func TestOnlyAMembersOwnWordsStopAnother(t *testing.T) {
	forbidden := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) })
	saying := func(code codes.Code, words string) string { return grpcServer(t, status.Error(code, words)) }
	firstRemoved := saying(codes.PermissionDenied, "this member has been removed from the cluster")
	for name, test := range map[string]struct {
		url    string
		format uint32
		want   error
	}{
		"HTTP 403":        {url: webServer(t, forbidden)},
		"a code alone":    {url: saying(codes.PermissionDenied, "RBAC: access denied")},
		"the other code":  {url: saying(codes.DataLoss, "data loss")},
		"another member":  {url: saying(codes.PermissionDenied, "member 3 has been removed from cluster 7, says member 2")},
		"another cluster": {url: saying(codes.PermissionDenied, "member 1 has been removed from cluster 8, says member 2")},
		"this release":    {url: saying(codes.PermissionDenied, "member 1 has been removed from cluster 7, says member 2"), want: ErrRemoved},

		"the first release, of a removal":     {url: firstRemoved, want: ErrRemoved},
		"the first release, of a wiped disk":  {url: saying(codes.DataLoss, "the cluster knows this member with a different data directory"), want: ErrWiped},
		"the first release, once left behind": {url: firstRemoved, format: wire.Format2},
	} {
		e := newEnd(t, 1)
		e.SetCluster(&member.Cluster{ID: clusterID, Format: test.format})
		if _, err := e.greeting(messagesStream, 2).openAt(t.Context(), dial, test.url); err == nil {
			t.Fatalf("%s: the greeting succeeded", name)
		}
		var got error
		if len(e.refusals) > 0 {
			got = <-e.refusals
		}
		if !errors.Is(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}

func TestMemberBelowTheClustersFormatIsRefusedAtBothEnds(t *testing.T) {
	raised, outdated := newEnd(t, 1), newEnd(t, 2)
	join(t, raised, outdated)
	cluster := clusterOf(raised, outdated)
	cluster.Format = wire.Format2
	raised.SetCluster(cluster)
	raised.expect(t, Down)
	outdated.expect(t, Down)

	for caller, called := range map[*end]*end{raised: outdated, outdated: raised} {
		_, err := caller.greeting(messagesStream, called.member.ID).openAt(t.Context(), dial, called.url)
		if err == nil || !strings.Contains(err.Error(), "member 2 runs a release that knows only format 1") {
			t.Errorf("member %d called: %v", caller.member.ID, err)
		}
	}
}

func TestStrangersAndBadFramesAreRefusedWithTheCause(t *testing.T) {
	e := newEnd(t, 2)
	good := helloTo(e, 1)
	edited := func(edit func(*wire.Hello)) []byte {
		h := good
		edit(&h)
		return h.Marshal()
	}
	for want, frames := range map[string][][]byte{
		"speaks protocol":       {edited(func(h *wire.Hello) { h.Protocol++ })},
		"cluster ID mismatch":   {edited(func(h *wire.Hello) { h.ClusterID++ })},
		"member ID mismatch":    {edited(func(h *wire.Hello) { h.To++ })},
		"greeting is malformed": {{0xff}},
		"malformed data":        {good.Marshal(), {0xff}},
		"larger than max":       {good.Marshal(), make([]byte, maxFrameBytes(0)+1)},
		"too many messages":     {good.Marshal(), []byte(strings.Repeat("\x01\x00", maxFrameMessages+1))},
	} {
		c := rawStream(t, e, messagesStream)
		var err error
		for _, frame := range frames {
			_, err = c.exchange(frame)
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
