package api

import (
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/share"
)

const (
	// smallReadBytes is the largest response that is charged with its call, and
	// so never waits behind large reads.
	smallReadBytes = 64 << 10
	// queuedBytes is what gRPC and the message itself keep for each response
	// that waits to be written.
	queuedBytes = 384
	// gatewayFactor is how many times its own size a response takes while the
	// gateway decodes it and turns it into JSON.
	gatewayFactor = 4
)

var (
	errResponseTooLarge = status.Error(codes.ResourceExhausted, "etcdserver: response is too large for one message; set a limit or use RangeStream")
	errMustWait         = errors.New("the response must wait for room")
)

// cost returns what a response of some size counts as.
func (c *call) cost(size int64) int64 {
	if c.ticket != nil {
		return size * gatewayFactor
	}
	return size
}

// largestResponse returns the size of the largest response that can be built
// and sent.
func (c *call) largestResponse() int64 {
	if c.api.opts.MemoryLimitBytes > 0 {
		return c.api.opts.maxResponseBytes() / c.cost(1)
	}
	return c.api.opts.maxResponseBytes()
}

// loanFor returns the loan that is to cover a unary response, and its size then.
func (c *call) loanFor(size int64) (*share.Loan, int64) {
	if size <= smallReadBytes {
		return &c.loan, c.baseBytes + c.requestBytes + c.cost(size)
	}
	if c.readLoan == nil {
		c.readLoan = c.api.budgets.reads.NewLoan(c.client)
	}
	return c.readLoan, c.cost(size)
}

func (c *call) covers(size int64) bool { return size <= max(c.reserved, includedBytes) }

// tryReserve makes room for a unary response before it is built. If there is
// none now it returns errMustWait, and notes the size in c.wanted.
func (c *call) tryReserve(size int64) error {
	if c.covers(size) {
		return nil
	}
	if size > c.largestResponse() {
		return errResponseTooLarge
	}
	if loan, total := c.loanFor(size); !loan.TryCover(total) {
		c.wanted = size
		return errMustWait
	}
	c.reserved = size
	return nil
}

// reserve is tryReserve for a caller that can wait.
func (c *call) reserve(size int64) error {
	if err := c.tryReserve(size); !errors.Is(err, errMustWait) {
		return err
	}
	return c.awaitRoom(size)
}

func (c *call) awaitRoom(size int64) error {
	if c.readLoan != nil {
		c.readLoan.Set(0) // Reads that each held a part could wait for one another.
	}
	loan, total := c.loanFor(size)
	if err := loan.Cover(&c.ctx, total); err != nil {
		return err
	}
	c.reserved = size
	return nil
}

// encodeResponse returns a unary handler's response as a message that the
// call's loans cover.
func (c *call) encodeResponse(response any) (*reply.Message, error) {
	m, encoded := response.(*reply.Message)
	if encoded {
		// It was reserved by an estimate, and a write can no longer be refused.
		size := int64(m.Len())
		if c.readLoan != nil {
			c.readLoan.Set(c.cost(size))
		} else if !c.covers(size) {
			loan, total := c.loanFor(size)
			loan.Set(total)
		}
		return m, nil
	}
	decoded := response.(proto.Message)
	// The budget for calls lets only a few wait, which matters for a response
	// that exists already.
	if size := int64(proto.Size(decoded)); !c.covers(size) && c.loan.Cover(&c.ctx, c.baseBytes+c.requestBytes+c.cost(size)) != nil {
		return nil, rpctypes.ErrGRPCTimeout // Unlike a refusal, this allows that the call took effect.
	}
	return reply.Encode(decoded)
}

// SendMsg sends a stream's next response, once there is room for it.
func (c *call) SendMsg(response any) error {
	decoded := response.(proto.Message)
	loan := c.api.budgets.calls.NewLoan(c.client)
	err := loan.Cover(&c.ctx, c.cost(int64(proto.Size(decoded)))+includedBytes+queuedBytes)
	var m *reply.Message
	if err == nil {
		m, err = reply.Encode(decoded)
	}
	if err != nil {
		loan.Repay()
		return err
	}
	err = c.send(m, share.Loans{loan})
	key, _ := firstRange(c.request)
	c.accountSoFar(0, key, nil)
	return err
}

// send leaves a message with gRPC. Whatever happens, the loans are repaid once
// the message no longer takes memory.
func (c *call) send(m *reply.Message, loans share.Loans) error {
	c.sentBytes.Add(int64(m.Len()))
	loans.Sent()
	if c.ticket != nil {
		c.ticket.Hold(loans)
		loans = share.Loans{}
	}
	m.Seal(loans)
	c.method.metrics.sent.Inc()
	err := c.ServerStream.SendMsg(m)
	// gRPC drops, without freeing it, a message that it queues just as the
	// stream is reset. The stream's context has ended by then.
	if err != nil || c.hasEnded() {
		loans.Repay()
	}
	return err
}
