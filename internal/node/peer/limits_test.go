package peer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

func (e *end) overflows(limit string) float64 {
	return valueOf(e.metrics.overflows.WithLabelValues(limit))
}

func newStream(ctx context.Context, c *call) error {
	_, err := c.client.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, "/"+service+"/"+reportStream)
	return err
}

func TestConnectionCarriesOneStreamAtATime(t *testing.T) {
	c := rawStream(t, newEnd(t, 1), messagesStream)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := newStream(ctx, c); status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("a second stream: %v", err)
	}
}

func TestLargeMetadataIsRefused(t *testing.T) {
	c := rawStream(t, newEnd(t, 1), reportStream)
	ctx := metadata.AppendToOutgoingContext(t.Context(), "large", strings.Repeat("x", maxHeaderBytes))
	must(t, c.CloseSend())
	if err := newStream(ctx, c); err == nil || !strings.Contains(err.Error(), "header list size") {
		t.Errorf("got %v", err)
	}
}

func TestCallerThatHasNotGreetedMaySendLittle(t *testing.T) {
	e := newEnd(t, 1)
	for i, stream := range []string{messagesStream, snapshotStream, reportStream} {
		hello := helloTo(e, 2)
		hello.Release = strings.Repeat("x", maxUngreetedBytes)
		if _, err := rawStream(t, e, stream).exchange(hello.Marshal()); status.Code(err) != codes.Unavailable {
			t.Errorf("%s: got %v", stream, err)
		}
		eventually(t, "the metric", func() bool { return e.overflows(greetingLimit) == float64(i+1) })
	}
}

func TestCallerCannotKeepAConnectionThatItDoesNotUse(t *testing.T) {
	t.Parallel()
	e := newEnd(t, 1, func(c *Config) { c.Silence = time.Second })
	// The time is the product's own, so all of the callers wait together.
	mute, err := dial(t.Context(), e.url)
	must(t, err)
	defer func() { _ = mute.Close() }()
	ungreeted := rawStream(t, e, messagesStream)
	answered := rawStream(t, e, reportStream)
	_, err = answered.exchange(wire.Question{}.Marshal())
	must(t, err)
	silent := rawStream(t, e, messagesStream)
	_, err = silent.exchange(helloTo(e, 2).Marshal())
	must(t, err)

	must(t, mute.SetReadDeadline(time.Now().Add(time.Minute)))
	if _, err := mute.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("a connection that said nothing: %v", err)
	}
	for _, c := range []*call{ungreeted, answered, silent} {
		await(t, c.conn.ctx.Done())
	}
}

func TestUnknownMembersAreFewAndForgottenWhenTheyLeave(t *testing.T) {
	e := newEnd(t, 1, blip(time.Millisecond))
	e.SetCluster(clusterOf(e))
	greet := func(from uint64) (*call, error) {
		c := rawStream(t, e, messagesStream)
		_, err := c.exchange(helloTo(e, from).Marshal())
		return c, err
	}
	var last *call
	for id := range uint64(maxGuests) {
		c, err := greet(100 + id)
		must(t, err)
		last = c
	}
	if _, err := greet(2); err == nil || !strings.Contains(err.Error(), "too many unknown members") || e.overflows(guestLimit) != 1 {
		t.Fatalf("got %v", err)
	}
	must(t, last.Close())
	eventually(t, "room for another", func() bool {
		_, err := greet(2)
		return err == nil
	})
}

func TestMemberMayHaveOnlySoManyStreamsAndAddresses(t *testing.T) {
	e := newEnd(t, 1, func(c *Config) { c.Dial = noDial })
	hello := helloTo(e, 2)
	for i := range 100 {
		hello.PeerURLs = append(hello.PeerURLs, fmt.Sprint("unix:///", i))
	}
	for i := range maxContacts + 1 {
		_, err := rawStream(t, e, messagesStream).exchange(hello.Marshal())
		if refused := status.Code(err) == codes.ResourceExhausted; refused != (i == maxContacts) {
			t.Fatalf("stream %d: %v", i, err)
		}
	}
	if urls := e.link(2).urls(); len(urls) != maxGreetedURLs || e.overflows(contactLimit) != 1 {
		t.Errorf("%d URLs are tried, and %v streams were refused", len(urls), e.overflows(contactLimit))
	}
}

func TestMemberIsCalledBackOnlySoOftenAtOnce(t *testing.T) {
	a, b := newEnd(t, 1), newEnd(t, 2)
	join(t, a, b)
	for range maxCallBacks {
		carrier, err := a.link(2).askForCallBack(t.Context())
		must(t, err)
		t.Cleanup(func() { _ = carrier.Close() })
	}
	a.link(2).newestIncoming().echo(wire.Echo{CallBack: 1})
	eventually(t, "the refusal", func() bool { return b.overflows(callBackLimit) == 1 })
}

func TestHashesAreComputedOneAtATime(t *testing.T) {
	var hashing atomic.Int64
	e := newEnd(t, 1, func(c *Config) {
		c.Report = func(revision int64) wire.Report {
			if revision == 0 {
				return wire.Report{}
			}
			defer hashing.Add(-1)
			atOnce := hashing.Add(1)
			time.Sleep(20 * time.Millisecond)
			return wire.Report{Applied: uint64(atOnce)}
		}
	})
	var asking sync.WaitGroup
	for range 8 {
		asking.Go(func() {
			if report, err := Ask(t.Context(), dial, e.member.PeerURLs, 1); err != nil || report.Applied != 1 {
				t.Errorf("%d at once, %v", report.Applied, err)
			}
		})
	}
	asking.Wait()
}

func TestSnapshotThatStandsStillIsAbandonedByEitherEnd(t *testing.T) {
	t.Parallel()
	impatient := func(c *Config) { c.SnapshotStall = time.Second }

	sender := newEnd(t, 1, impatient)
	hung := newEnd(t, 2, func(c *Config) {
		c.Snapshot = func(uint64, *raftpb.Message, func() ([]byte, error)) error {
			<-t.Context().Done()
			return nil
		}
	})
	join(t, sender, hung)
	if err := sender.sendSnapshot(hung, nil, []byte("row")); !errors.Is(err, errStalled) {
		t.Errorf("the sender got %v", err)
	}

	gaveUp := make(chan error, 1)
	receiver := newEnd(t, 3, impatient, func(c *Config) {
		c.Snapshot = func(_ uint64, _ *raftpb.Message, next func() ([]byte, error)) error {
			_, err := next()
			gaveUp <- err
			return err
		}
	})
	c := rawStream(t, receiver, snapshotStream)
	first, err := wire.AppendMessage(nil, sender.message(raftpb.MsgSnap, 0, 0))
	must(t, errors.Join(err, c.SendMsg(helloTo(receiver, 1).Marshal()), c.SendMsg(first)))
	if err := await(t, gaveUp); err == nil || errors.Is(err, io.EOF) {
		t.Errorf("the receiver got %v", err)
	}
}
