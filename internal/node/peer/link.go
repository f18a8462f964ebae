package peer

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// maxQueueBytes bounds what waits for one member. It is above what raft and
	// admission let through together, so only a stuck link overflows.
	maxQueueBytes = 128 << 20
	firstRedial   = 5 * time.Millisecond
	slowestRedial = 500 * time.Millisecond
)

// link keeps a stream open to one member and sends what is queued for it.
type link struct {
	t       *Transport
	to      uint64
	metrics linkMetrics
	ctx     context.Context
	cancel  context.CancelFunc
	retire  sync.Once
	queued  chan struct{}
	redial  chan struct{}
	bootID  uint64 // Of the process last reached.

	mu         sync.Mutex
	urls       []string
	up         bool
	greeting   wire.Hello // The latest, in either direction.
	queue      []wire.Message
	queueBytes int
}

func newLink(t *Transport, to uint64, urls []string) *link {
	l := &link{t: t, to: to, urls: urls, queued: make(chan struct{}, 1), redial: make(chan struct{}, 1)}
	l.metrics = t.metrics.forLink(t.cfg.Self.From, to)
	l.ctx, l.cancel = context.WithCancel(t.ctx)
	return l
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (l *link) setURLs(urls []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.urls = urls
}

func (l *link) addresses() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.urls)
}

func (l *link) isUp() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.up
}

func (l *link) greeted(h wire.Hello) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.greeting = h
}

func (l *link) enqueue(m wire.Message) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.up || l.queueBytes >= maxQueueBytes {
		l.metrics.dropped.Inc()
		return false
	}
	l.queue, l.queueBytes = append(l.queue, m), l.queueBytes+m.Size()
	l.metrics.queueBytes.Set(float64(l.queueBytes))
	signal(l.queued)
	return true
}

func (l *link) setUp(up bool) {
	l.mu.Lock()
	l.metrics.dropped.Add(float64(len(l.queue)))
	l.metrics.queueBytes.Set(0)
	l.up, l.queue, l.queueBytes = up, nil, 0
	l.mu.Unlock()
	if up {
		l.metrics.active.Set(1)
		l.t.cfg.Link(l.to, Up)
	} else {
		l.metrics.active.Set(0)
		l.metrics.disconnects.Inc()
		l.t.cfg.Link(l.to, Down)
	}
}

func (l *link) run() {
	defer l.t.metrics.forget(l.to)
	log := l.t.cfg.Logger.With("member", hex(l.to))
	var delay time.Duration
	var complained time.Time
	for {
		began := time.Now()
		connected, err := l.connect()
		if l.ctx.Err() != nil {
			return
		}
		if connected {
			log.Warn("lost the connection to a member", "error", err)
		} else if delay == slowestRedial && time.Since(complained) > 10*time.Second {
			complained = time.Now()
			log.Warn("cannot reach a member", "urls", l.addresses(), "error", err)
		}
		if connected && time.Since(began) > slowestRedial {
			delay = 0
			continue
		}
		// Said more than once, since a heartbeat that was still on its way can
		// make the replica believe in the leader again.
		if errors.Is(err, errNobodyListens) && l.bootID != 0 && delay < slowestRedial {
			l.t.cfg.Link(l.to, Gone)
		}
		if delay = min(max(2*delay, firstRedial), slowestRedial); connected {
			delay = firstRedial
		}
		select {
		case <-time.After(delay):
		case <-l.redial:
		case <-l.ctx.Done():
			return
		}
	}
}

// connect runs one stream until it fails.
func (l *link) connect() (connected bool, err error) {
	ctx, cancel := context.WithCancelCause(l.ctx)
	defer cancel(nil)
	silence := time.AfterFunc(l.t.cfg.Silence, func() { cancel(errors.New("it stopped answering")) })
	defer silence.Stop()

	c, err := open(ctx, l.t.cfg.Dial, l.addresses(), messagesStream)
	if err != nil {
		return false, err
	}
	defer c.close()
	hello, err := l.t.greet(c, l.to)
	if err != nil {
		return false, err
	}
	if l.bootID != 0 && l.bootID != hello.BootID {
		l.t.cfg.Link(l.to, Gone)
	}
	l.bootID = hello.BootID
	l.greeted(hello)
	silence.Reset(l.t.cfg.Silence)
	l.t.cfg.Logger.Info("connected to a member", "member", hex(l.to))
	l.setUp(true)
	defer l.setUp(false)

	epoch := time.Now()
	var echoes sync.WaitGroup
	echoes.Go(func() { cancel(l.readEchoes(c, epoch, silence)) })
	if err := l.write(ctx, c, epoch); err != nil {
		cancel(err)
	}
	echoes.Wait()
	return true, context.Cause(ctx)
}

func (l *link) readEchoes(c *call, epoch time.Time, silence *time.Timer) error {
	for {
		frame, err := receive(c)
		if err != nil {
			return err
		}
		echo, _, err := wire.NextMessage(frame)
		if err != nil {
			return err
		}
		silence.Reset(l.t.cfg.Silence)
		l.metrics.roundTrip.Observe((time.Since(epoch) - time.Duration(echo.Ping)).Seconds())
	}
}

func (l *link) write(ctx context.Context, c *call, epoch time.Time) error {
	pings := time.NewTicker(pingInterval)
	defer pings.Stop()
	batch := []wire.Message{{Ping: uint64(time.Since(epoch))}}
	for {
		if err := l.send(c, batch); err != nil {
			return err
		}
		clear(batch)
		select {
		case <-l.queued:
			l.mu.Lock()
			batch, l.queue, l.queueBytes = l.queue, batch[:0], 0
			l.metrics.queueBytes.Set(0)
			l.mu.Unlock()
		case <-pings.C:
			batch = append(batch[:0], wire.Message{Ping: uint64(time.Since(epoch))})
		case <-ctx.Done():
			return nil
		}
	}
}

// send packs the messages into as few frames as it can.
func (l *link) send(c *call, messages []wire.Message) (err error) {
	for len(messages) > 0 {
		n, size := 0, 0
		for ; n < len(messages) && size < frameBytes; n++ {
			size += messages[n].Size()
		}
		frame := make([]byte, 0, size)
		for _, m := range messages[:n] {
			if frame, err = wire.AppendMessage(frame, m); err != nil {
				return err
			}
		}
		if err := c.SendMsg(frame); err != nil {
			return err
		}
		l.metrics.sent.Add(float64(len(frame)))
		messages = messages[n:]
	}
	return nil
}
