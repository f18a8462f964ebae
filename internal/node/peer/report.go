package peer

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

// Ask fetches the report of whichever member is at the URLs, with the hash of
// its keys at hashRevision unless that is zero. It needs no handshake, since a
// joining member asks it to learn who it is.
func Ask(ctx context.Context, dial Dialer, urls []string, hashRevision int64) (wire.Report, error) {
	c, err := open(ctx, dial, urls, reportStream)
	if err != nil {
		return wire.Report{}, err
	}
	defer c.close()
	frame, err := c.exchange(wire.Question{HashRevision: hashRevision}.Marshal())
	if err != nil {
		return wire.Report{}, err
	}
	return wire.UnmarshalReport(frame)
}

func (t *Transport) serveReport(s grpc.ServerStream) error {
	frame, err := receive(s)
	if err != nil {
		return err
	}
	question, err := wire.UnmarshalQuestion(frame)
	if err != nil {
		return status.Error(codes.InvalidArgument, "the question is malformed")
	}
	return s.SendMsg(question.Answer(t.cfg.Report(question.HashRevision)))
}
