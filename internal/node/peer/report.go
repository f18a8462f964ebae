package peer

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

// Ask fetches the report of whichever member is at the URLs, with the hash of
// its keys at hashRevision unless that is zero. It needs no handshake, since a
// joining member asks it to learn who it is.
func Ask(ctx context.Context, dial Dialer, urls []string, hashRevision int64) (wire.Report, error) {
	return ask(ctx, urls, 0, hashRevision, func(ctx context.Context, route string, p purpose) (*call, error) {
		return p.openAt(ctx, dial, route)
	})
}

// Ask fetches the report of one member, by any route. The member has patience
// to answer, on top of the time that the distance to it takes.
func (t *Transport) Ask(ctx context.Context, id uint64, hashRevision int64, patience time.Duration) (wire.Report, error) {
	l := t.link(id)
	if l == nil {
		return wire.Report{}, errNoSuchMember
	}
	ctx, cancel := context.WithTimeout(ctx, patience+2*l.setupTime())
	defer cancel()
	return ask(ctx, l.routes(), id, hashRevision, l.openBy)
}

// ask finds a route with a question that is quick to answer, and only then asks
// for a hash. A slow answer would have the member hash its keys for every route.
func ask(ctx context.Context, routes []string, id uint64, hashRevision int64,
	open func(context.Context, string, purpose) (*call, error),
) (wire.Report, error) {
	c, err := firstOf(ctx, routes, func(ctx context.Context, route string) (*call, error) {
		return open(ctx, route, asking(id, 0))
	})
	if err == nil && hashRevision != 0 {
		_ = c.Close()
		c, err = open(ctx, c.route, asking(id, hashRevision))
	}
	if err != nil {
		return wire.Report{}, err
	}
	_ = c.Close()
	return c.report, nil
}

// asking returns the purpose of a stream that fetches a report: that of the
// given member, or of any if id is zero.
func asking(id uint64, hashRevision int64) purpose {
	return purpose{reportStream, func(c *call) error {
		if hashRevision != 0 {
			c.conn.stayOpen()
		}
		frame, err := c.exchange(wire.Question{HashRevision: hashRevision}.Marshal())
		if err != nil {
			return err
		}
		c.report, err = wire.UnmarshalReport(frame)
		if err != nil {
			return err
		}
		if id != 0 && !c.report.MayBeFrom(id) {
			return fmt.Errorf("member %x answered instead", c.report.Member)
		}
		return nil
	}}
}

func (t *Transport) serveReport(s grpc.ServerStream, _ *conn, frame []byte) error {
	question, err := wire.UnmarshalQuestion(frame)
	if err != nil {
		return status.Error(codes.InvalidArgument, "the question is malformed")
	}
	// A hash reads every key, and anyone may ask for one.
	if question.HashRevision != 0 {
		if err := t.hashing.Acquire(s.Context(), 1); err != nil {
			return status.FromContextError(err).Err()
		}
		defer t.hashing.Release(1)
	}
	report := t.cfg.Report(question.HashRevision)
	report.Member = t.cfg.Self.From
	return s.SendMsg(question.Answer(report))
}
