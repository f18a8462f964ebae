package peer

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/tenure-db/tenure/internal/wake"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// These bound what waits for one member. They are above what raft and
	// admission let through together, so only a stuck lane overflows.
	maxUrgentBytes = 16 << 20
	maxBulkBytes   = 128 << 20

	fastestRedial = 5 * time.Millisecond
	slowestRedial = 500 * time.Millisecond
	// quickReconnects is how many streams may end in a row before the next has to
	// wait for slowestRedial.
	quickReconnects = 5
)

// lane keeps one stream of messages open to a member, and sends what is queued
// for it in order. It shares neither a window nor a socket with the other lane.
type lane struct {
	link   *link
	queue  queue
	redial wake.Signal
}

func newLane(l *link, limitBytes int) *lane {
	return &lane{
		link:   l,
		queue:  queue{limitBytes: limitBytes, filled: wake.NewSignal(), gauge: l.metrics.queueBytes, clock: l.t.clock},
		redial: wake.NewSignal(),
	}
}

func (ln *lane) isUrgent() bool { return ln == ln.link.urgent }

func (ln *lane) run() {
	l := ln.link
	// A member that is dialled calls back at once, and must find the port served.
	select {
	case <-l.t.cfg.Port.served:
	case <-l.ctx.Done():
	}
	reconnects := rate.NewLimiter(rate.Every(slowestRedial), quickReconnects)
	for reconnects.Wait(l.ctx) == nil {
		if c, err := ln.reach(); err == nil {
			ln.serve(c)
		}
	}
}

// reach tries the routes to the member until one works or the link is closed.
func (ln *lane) reach() (*call, error) {
	l := ln.link
	r := newRace(l.ctx, func(ctx context.Context, route string) (*call, error) {
		began := time.Now()
		c, err := l.openBy(ctx, route, l.t.greeting(messagesStream, l.to))
		if err != nil && ctx.Err() == nil {
			l.noteFailure(route, began, err)
		}
		return c, err
	})
	for began := time.Now(); !r.over(); {
		r.round(l.routes())
		if r.over() {
			break
		}
		// The bulk lane is woken when the urgent one gets through.
		delay := slowestRedial
		if ln.isUrgent() {
			delay = min(max(time.Since(began)/4, fastestRedial), slowestRedial)
		}
		if time.Since(began) > 2*slowestRedial+l.setupTime() && len(r.failures) > 0 {
			l.complaints.Do(func() { l.logger.Warn("cannot reach a member", "urls", l.urls(), "error", r.failure()) })
		}
		due := time.After(delay)
		for r.await(due, ln.redial) {
		}
	}
	return r.finish()
}

// serve runs one stream until it fails.
func (ln *lane) serve(c *call) {
	l := ln.link
	defer func() { _ = c.Close() }()
	k := &contact{conn: c.conn, hello: c.hello}
	if l.enter(k) != nil {
		return
	}
	defer l.leave(k)
	if ln.isUrgent() {
		l.noteRoute(c)
	}
	c.conn.closeIfSilent(l.t.cfg.Silence)
	l.laneOpened(ln, c)

	var reading sync.WaitGroup
	var readErr error
	reading.Go(func() {
		readErr = c.conn.explain(ln.readEchoes(c))
		c.conn.hangUp(readErr)
	})
	// io.EOF says only that the stream has ended. The reader learns why.
	if err := ln.write(c); err != nil && !errors.Is(err, io.EOF) {
		c.conn.hangUp(err)
	}
	reading.Wait()
	l.laneClosed(ln, readErr)
}

func (ln *lane) readEchoes(c *call) error {
	l := ln.link
	var shortest time.Duration
	for {
		frame, err := receive(c)
		if err != nil {
			return err
		}
		echo, err := wire.UnmarshalEcho(frame)
		if err != nil {
			return err
		}
		if echo.CallBack != 0 {
			l.callBack(echo.CallBack)
		}
		now := l.t.clock()
		if echo.Ping == 0 || echo.Ping > now {
			continue
		}
		ln.queue.delivered(echo.Ping)
		if !ln.isUrgent() {
			continue
		}
		roundTrip := time.Duration(now - echo.Ping)
		l.metrics.roundTrip.Observe(roundTrip.Seconds())
		if shortest == 0 || roundTrip < shortest {
			shortest = roundTrip
			l.roundTrip.Store(int64(shortest))
		}
	}
}

func (ln *lane) write(c *call) error {
	l := ln.link
	ping := func() { ln.queue.push(wire.Message{Ping: l.t.clock()}) }
	pings := time.NewTicker(l.t.pingInterval())
	defer pings.Stop()
	ping()
	var batch []wire.Message
	for {
		select {
		case <-ln.queue.filled:
		case <-pings.C:
			ping()
			continue
		case <-c.conn.ctx.Done():
			return nil
		}
		var size int
		batch, size = ln.queue.take(batch[:0])
		if err := l.sendFrame(c, batch, size); err != nil {
			return err
		}
		clear(batch)
	}
}

// sendFrame sends the messages, if there are any, as one frame of about the given size.
func (l *link) sendFrame(c *call, messages []wire.Message, size int) (err error) {
	if len(messages) == 0 {
		return nil
	}
	frame := make([]byte, 0, size)
	for _, m := range messages {
		frame, err = wire.AppendMessage(frame, m)
		if err != nil {
			return err
		}
	}
	l.metrics.sent.Add(float64(len(frame)))
	return c.SendMsg(frame)
}
