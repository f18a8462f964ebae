package peer

import (
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

// The two refusals after which a member must stop.
var (
	ErrRemoved = errors.New("this member has been removed from the cluster")
	ErrWiped   = errors.New("the cluster knows this member with a different data directory")
)

// verdict is a refusal that stops the caller. A code alone proves nothing, since
// gRPC gives one to any web server's answer: 403 becomes PermissionDenied. The
// caller therefore believes only the exact words, which never change.
type verdict struct {
	cause error
	code  codes.Code
	// words takes the IDs of the caller, the cluster and the member that refuses.
	words string
	// firstWords is the first release's wording. It names nobody, but that
	// release says it only after it has matched the IDs in the greeting.
	firstWords string
}

var (
	removed = verdict{
		ErrRemoved, codes.PermissionDenied,
		"member %x has been removed from cluster %x, says member %x",
		"this member has been removed from the cluster",
	}
	wiped = verdict{
		ErrWiped, codes.DataLoss,
		"member %x of cluster %x had a different data directory, says member %x",
		"the cluster knows this member with a different data directory",
	}
)

// against returns the refusal of a greeting.
func (v verdict) against(h wire.Hello) *status.Status {
	return status.Newf(v.code, v.words, h.From, h.ClusterID, h.To)
}

// isIn reports whether err is this verdict, given in answer to the greeting.
func (v verdict) isIn(err error, h wire.Hello, clusterFormat uint32) bool {
	answer := status.Convert(err)
	if answer.Code() != v.code {
		return false
	}
	return answer.Message() == v.against(h).Message() || clusterFormat <= wire.Format1 && answer.Message() == v.firstWords
}

// hello returns this member's greeting. Its URLs are those of both the cluster's
// record and its own settings, since either may be the newer.
func (t *Transport) hello(to uint64) wire.Hello {
	h := t.cfg.Self
	h.To = to
	recorded, _ := t.currentCluster().Get(h.From)
	h.PeerURLs = distinct(recorded.PeerURLs, h.PeerURLs)
	return h
}

// distinct joins lists, and keeps the first of each item.
func distinct(lists ...[]string) []string {
	var all []string
	for _, item := range slices.Concat(lists...) {
		if !slices.Contains(all, item) {
			all = append(all, item)
		}
	}
	return all
}

// greeting returns the purpose of a stream to a member that begins with greetings.
func (t *Transport) greeting(stream string, to uint64) purpose {
	return purpose{stream, func(c *call) error {
		hello := t.hello(to)
		frame, err := c.exchange(hello.Marshal())
		if err != nil {
			t.heedVerdict(err, hello)
			t.noteOtherCluster(err, hello)
			return err
		}
		c.hello, err = wire.UnmarshalHello(frame)
		if err != nil {
			return err
		}
		if c.hello.ClusterID != hello.ClusterID || c.hello.From != to || c.hello.To != hello.From {
			return fmt.Errorf("member %x of cluster %x answered instead", c.hello.From, c.hello.ClusterID)
		}
		if err := checkFormat(c.hello, t.currentCluster().Format); err != nil {
			t.warnOfRefusal(to, err)
			return err
		}
		return nil
	}}
}

func (t *Transport) heedVerdict(answer error, hello wire.Hello) {
	for _, v := range []verdict{removed, wiped} {
		if v.isIn(answer, hello, t.currentCluster().Format) {
			t.cfg.Refused(v.cause)
		}
	}
}

// checkFormat refuses a member that could not apply the cluster's log.
func checkFormat(h wire.Hello, clusterFormat uint32) error {
	if h.Format >= clusterFormat {
		return nil
	}
	return fmt.Errorf("the cluster uses format %d, and member %x runs a release that knows only format %d: upgrade it",
		clusterFormat, h.From, h.Format)
}

func (t *Transport) warnOfRefusal(id uint64, cause error) {
	t.refusalWarnings.Do(func() {
		t.cfg.Logger.Warn("refused a member", "member", hex(id), "error", status.Convert(cause).Message())
	})
}

// welcome answers a caller's greeting, or refuses it. Unless it fails, the caller
// must take the contact off its link with leave.
func (t *Transport) welcome(s stream, greeting []byte, k *contact) (*link, error) {
	var err error
	k.hello, err = wire.UnmarshalHello(greeting)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, "the greeting is malformed")
	}
	l, err := t.admit(k.hello)
	if err == nil {
		err = l.enter(k)
	}
	if err != nil {
		t.warnOfRefusal(k.hello.From, err)
		return nil, err
	}
	k.conn.trusted.Store(true)

	answer := t.hello(k.hello.From)
	answer.SocketPath = socketPath(k.conn.RemoteAddr(), k.conn.LocalAddr())
	if err := s.SendMsg(answer.Marshal()); err != nil {
		l.leave(k)
		return nil, err
	}
	return l, nil
}

// admit returns the link to a caller that may be let in.
func (t *Transport) admit(h wire.Hello) (*link, error) {
	const stranger = codes.FailedPrecondition
	self := t.cfg.Self
	switch {
	case h.Protocol != self.Protocol:
		return nil, status.Errorf(stranger, "this member speaks protocol %d, not %d", self.Protocol, h.Protocol)
	case h.ClusterID != self.ClusterID:
		return nil, status.Errorf(stranger, otherClusterWords, self.ClusterID, h.ClusterID)
	case t.currentCluster().IsRemoved(h.From):
		// It may have been away for so long that every ID it knows has been replaced.
		return nil, removed.against(h).Err()
	case h.To != self.From || h.From == self.From || h.From == 0:
		return nil, status.Errorf(stranger, "member ID mismatch: this is %x, and %x called for %x", self.From, h.From, h.To)
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	m, _ := t.cluster.Get(h.From)
	outdated := checkFormat(h, t.cluster.Format)
	switch {
	case t.ctx.Err() != nil:
		return nil, errLinkClosed
	case t.cluster.IsRemoved(h.From):
		return nil, removed.against(h).Err()
	case outdated != nil:
		return nil, status.Error(stranger, outdated.Error())
	case m.DiskID != 0 && m.DiskID != h.DiskID:
		return nil, wiped.against(h).Err()
	case !t.hasRoomFor(h.From):
		t.metrics.overflowed(guestLimit)
		return nil, status.Error(codes.ResourceExhausted, "too many unknown members")
	}
	// An unknown member may have joined, and even lead, since this one last heard.
	return t.linkTo(h.From), nil
}
