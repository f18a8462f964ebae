package api

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/audit"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// callBytes is what a unary call costs in stack and in gRPC's structures,
	// with a request and a response of up to includedBytes each.
	callBytes     = 12 << 10
	includedBytes = 2 << 10
	// evictionGrace is how long an ended stream has to return. One that is
	// stuck in a send never would, so its connection is then closed.
	evictionGrace = time.Second
)

// call is one RPC in progress, and the stream that its handler sees. All that
// it receives and sends is charged to its client.
type call struct {
	grpc.ServerStream
	api    *API
	method *method
	ctx    callContext
	// ended is closed when the client cancels the call, or its connection breaks.
	ended <-chan struct{}

	client   share.Client
	identity share.Identity
	// ticket is set if the gateway relays the call.
	ticket *share.Ticket
	token  token
	caller wire.Caller

	// evict ends a long-lived call to make room for another client's.
	evict func()

	source source
	// request is set once it has been decoded, unless the client sends a stream.
	request any
	// These count the bytes that the accounts have yet to be told of.
	receivedBytes, sentBytes atomic.Int64

	// loan covers the call itself, its request and any response but a large
	// read. It has baseBytes for the first, and requestBytes for the second.
	loan                    share.Loan
	baseBytes, requestBytes int64
	// readLoan covers a large response.
	readLoan *share.Loan
	// reserved is how large a response the two cover, and wanted the size for
	// which they last had no room.
	reserved, wanted int64
}

// callContext gives a call's context all its values without an allocation.
type callContext struct {
	context.Context
	call *call
}

type callKey struct{}

func (c *callContext) Value(key any) any {
	switch key.(type) {
	case callKey:
		return c.call
	case share.ClientKey:
		return &c.call.client
	case share.IdentityKey:
		return &c.call.identity
	case audit.MethodKey:
		return &c.call.method.name
	case audit.RequestKey:
		return c.call.request
	case backend.CallerKey:
		return &c.call.caller
	}
	return c.Context.Value(key)
}

func callOf(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

func (c *call) Context() context.Context { return &c.ctx }

// hasEnded is cheaper than asking the context, whose many layers have left the
// processor's cache while the call waited.
func (c *call) hasEnded() bool {
	select {
	case <-c.ended:
		return true
	default:
		return false
	}
}

// serve runs one call from its headers to its end.
func (a *API) serve(m *method, service any, stream grpc.ServerStream) error {
	start := time.Now()
	m.metrics.started.Inc()
	c := &call{ServerStream: stream, api: a, method: m, ended: stream.Context().Done()}
	c.ctx = callContext{Context: stream.Context(), call: c}

	if err := c.identifyClient(); err != nil {
		m.metrics.finish(err, time.Since(start))
		return err
	}
	response, err := c.run(service)
	err = toStatus(err)
	took := time.Since(start)
	m.metrics.finish(err, took)
	c.record(start, took, response, err)
	if took > a.opts.SlowRequest && !m.longLived() {
		a.warnSlow(c, took, err)
	}
	if err != nil || response == nil {
		c.loans().Repay()
		return err
	}
	return c.send(response, c.loans())
}

// identifyClient names the call's client, without waiting for anything.
func (c *call) identifyClient() error {
	conn, ticket, err := share.Origin(&c.ctx)
	if err != nil {
		return err
	}
	c.client = conn.Client()
	c.ticket = ticket
	c.token = c.api.access.tokenOf(&c.ctx)
	if user := c.token.caller.User; user != "" {
		c.client.Name = user
	}
	c.identity = conn.Identity()
	c.identity.User = c.token.caller.User
	c.identity.Agent = c.userAgent()
	c.loan.Init(c.api.budgets.calls, c.client)
	return nil
}

func (c *call) userAgent() string {
	if c.ticket != nil {
		return c.ticket.Agent
	}
	if agents := backend.Metadata(c.ctx.Context)["user-agent"]; len(agents) > 0 {
		return agents[0]
	}
	return ""
}

func (c *call) loans() share.Loans { return share.Loans{&c.loan, c.readLoan} }

// run returns a unary call's response, or nil once a stream has ended.
func (c *call) run(service any) (*reply.Message, error) {
	if err := c.open(); err != nil {
		return nil, err
	}
	if !c.method.longLived() {
		return c.handle(service)
	}
	return c.runLongLived(service)
}

func (c *call) handle(service any) (*reply.Message, error) {
	if c.method.stream != nil {
		if err := c.admit(nil); err != nil {
			return nil, err
		}
		return nil, c.method.stream(service, c)
	}
	response, err := c.method.unary(service, &c.ctx, c.receiveAndAdmit, nil)
	if err != nil {
		return nil, err
	}
	return c.encodeResponse(response)
}

// runLongLived counts a call as a stream. Its context ends when the API closes,
// when its place is needed for a client that has far fewer, or, if the client
// asked, when the member has been without a leader for a while.
func (c *call) runLongLived(service any) (*reply.Message, error) {
	outer := c.ctx.Context
	ctx, cancel := context.WithCancelCause(outer)
	c.ctx.Context = ctx
	var leaderWatch sync.WaitGroup
	defer leaderWatch.Wait()
	defer cancel(nil)

	var returned atomic.Bool
	defer returned.Store(true)
	c.evict = func() {
		cancel(rpctypes.ErrGRPCRequestTooManyRequests)
		time.AfterFunc(evictionGrace, func() {
			if !returned.Load() {
				_ = c.client.Conn.Close() // It may have closed by itself.
			}
		})
	}
	place := c.api.budgets.streams.NewLoan(c.client)
	defer place.Repay()
	place.OnEviction(c.evict)
	if !place.Seize(1) {
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	}

	defer context.AfterFunc(c.api.closing, func() { cancel(rpctypes.ErrGRPCStopped) })()
	if requiresLeader(ctx) {
		leaderWatch.Go(func() {
			select {
			case <-c.api.node.Leaderless():
				cancel(rpctypes.ErrGRPCNoLeader)
			case <-ctx.Done():
			}
		})
	}
	response, err := c.handle(service)
	if err != nil && ctx.Err() != nil && outer.Err() == nil {
		return nil, context.Cause(ctx)
	}
	return response, err
}

// toStatus gives a context's error the code that clients and metrics expect.
func toStatus(err error) error {
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return status.FromContextError(err).Err()
	}
	return err
}
