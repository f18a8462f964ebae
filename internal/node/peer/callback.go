package peer

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync"

	"github.com/tenure-db/tenure/internal/connqueue"
	"github.com/tenure-db/tenure/internal/wire"
)

// A member that cannot dial another, but is dialled by it, asks it to call back.
// The two then swap roles on the new connection: the asker is gRPC's client, and
// greets as if it had dialled. So every kind of stream works over a one-way link.

const (
	// callBackRoute stands for a call back in a list of URLs.
	callBackRoute = "by call back"
	// maxCallBacks bounds the connections that one member may have this one make.
	maxCallBacks = 8
)

// callBacks holds those who wait to be called back, by the ticket that each gave out.
type callBacks struct{ waiting sync.Map }

// claim returns where to deliver a call back, or nil. A ticket is good once.
func (b *callBacks) claim(ticket uint64) *connqueue.Queue {
	waiting, _ := b.waiting.LoadAndDelete(ticket)
	asker, _ := waiting.(*connqueue.Queue)
	return asker
}

// askForCallBack returns a connection that the other member has made.
func (l *link) askForCallBack(ctx context.Context) (net.Conn, error) {
	incoming := l.newestIncoming()
	if incoming == nil {
		return nil, errors.New("the member is not connected to this one")
	}
	ticket := rand.Uint64() | 1
	arrivals := connqueue.New()
	waiting := &l.t.cfg.Port.callBacks.waiting
	waiting.Store(ticket, arrivals)
	defer waiting.Delete(ticket)

	ctx, cancel := context.WithTimeout(ctx, 2*setupTimeout)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = arrivals.Close() })
	defer context.AfterFunc(incoming.conn.ctx, cancel)()

	incoming.echo(wire.Echo{CallBack: ticket})
	carrier, err := arrivals.Accept()
	if err != nil {
		return nil, errors.New("the member did not call back")
	}
	return carrier, nil
}

// callBack connects to the other member, and serves it on that connection.
func (l *link) callBack(ticket uint64) {
	if !l.callingBack.TryAcquire(1) {
		l.t.metrics.overflowed(callBackLimit)
		return
	}
	l.t.running.Go(func() {
		defer l.callingBack.Release(1)
		carrier, err := firstOf(l.ctx, l.urls(), func(ctx context.Context, peerURL string) (net.Conn, error) {
			c, err := connect(ctx, l.t.cfg.Dial, peerURL)
			if err != nil {
				return nil, err
			}
			defer c.closeWith(ctx)()
			return upgrade(c, peerURL, ticket)
		})
		if err != nil {
			return // The asker reports that nobody called.
		}
		defer func() { _ = carrier.Close() }()
		c := connAt(carrier.LocalAddr())
		c.closeAfter(greetingTimeout)
		defer c.closeWith(l.ctx)()
		if l.t.cfg.Port.grpcConns.Offer(c.ctx, carrier) == nil {
			<-c.ctx.Done()
		}
	})
}
