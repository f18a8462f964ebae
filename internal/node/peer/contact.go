package peer

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

// A member is Gone when another process greets in its name, or when no stream is
// open with it in either direction and one of these follows:
//
//   - Its own machine refuses a connection. That is known to be so if the last
//     one passed no proxy.
//   - The route that last worked still fails after Config.Blip.
//   - There has been time to connect after a blip, whichever end has to dial.

// maxContacts bounds the streams that are open with one member. Four carry
// messages; the rest allow for snapshots and for streams that have yet to time out.
const maxContacts = 16

var (
	errLinkClosed = status.Error(codes.Unavailable, "the link is closed")
	errReplaced   = errors.New("another process has taken the member's place")
)

// contact is a stream with a member, in either direction, after the greetings.
type contact struct {
	conn  *conn
	hello wire.Hello
	// echoes is what to send back on an incoming stream. It is nil on the others.
	echoes chan wire.Echo
	// takesRequests is set if the other end acts on an echo that asks for a call back.
	takesRequests bool
	untie         func() bool
}

// absence is a time in which no stream is open with a member.
type absence struct {
	began time.Time
	// end is called with errGone if the member is shown to be gone, and with nil
	// if it returns.
	end context.CancelCauseFunc
}

var errGone = errors.New("gone")

// enter records a stream that has opened, and what its greeting says.
func (l *link) enter(k *contact) error {
	l.mu.Lock()
	if l.ctx.Err() != nil {
		l.mu.Unlock()
		return errLinkClosed
	}
	if k.echoes != nil && len(l.contacts) >= maxContacts {
		l.mu.Unlock()
		l.t.metrics.overflowed(contactLimit)
		return status.Error(codes.ResourceExhausted, "too many streams from this member")
	}
	replaced := l.greeting.From != 0 && l.greeting.BootID != k.hello.BootID
	if replaced {
		for _, stale := range l.contacts {
			stale.conn.hangUp(errReplaced)
		}
	}
	if l.absence != nil {
		l.absence.end(nil)
		l.absence = nil
	}
	k.untie = k.conn.closeWith(l.ctx)
	l.contacts = append(l.contacts, k)
	l.greeting = k.hello
	l.forwardsInOrder.Store(k.hello.Links == 0)
	l.mu.Unlock()

	if replaced {
		l.t.cfg.Link(l.to, Gone)
	}
	l.urgent.redial.Raise()
	l.bulk.redial.Raise()
	return nil
}

// leave records that a stream has ended, and that all it carried was delivered.
func (l *link) leave(k *contact) {
	k.untie()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.contacts = slices.DeleteFunc(l.contacts, func(other *contact) bool { return other == k })
	if len(l.contacts) > 0 || l.ctx.Err() != nil {
		return
	}
	ctx, end := context.WithCancelCause(l.ctx)
	l.absence = &absence{began: time.Now(), end: end}
	l.t.running.Go(func() {
		select {
		case <-time.After(l.t.cfg.Blip*3/2 + l.setupTime()):
			end(errGone)
		case <-ctx.Done():
		}
		if errors.Is(context.Cause(ctx), errGone) {
			l.t.cfg.Link(l.to, Gone)
			l.t.dismissGuest(l)
		}
	})
	l.urgent.redial.Raise()
}

// noteFailure weighs a failed attempt to connect, which began at the given time.
func (l *link) noteFailure(route string, began time.Time, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.absence == nil || route != l.lastRoute {
		return
	}
	refused := errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT)
	if refused && l.lastWasDirect || began.Sub(l.absence.began) >= l.t.cfg.Blip {
		l.absence.end(errGone)
	}
}

// newestIncoming returns the stream on which to ask for a call back, or nil.
func (l *link) newestIncoming() *contact {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, k := range slices.Backward(l.contacts) {
		if k.takesRequests && k.hello.Links > 0 && k.conn.ctx.Err() == nil {
			return k
		}
	}
	return nil
}

// dropOutdated ends the streams with a release that the cluster has left behind.
func (l *link) dropOutdated(clusterFormat uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, k := range l.contacts {
		if err := checkFormat(k.hello, clusterFormat); err != nil {
			k.conn.hangUp(err)
		}
	}
}
