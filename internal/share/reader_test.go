package share

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestWaiterBehindAReader(t *testing.T) {
	const never = time.Hour
	for name, c := range map[string]struct {
		responses, queued int
		// The holder reads a burst after each pause, and has finished after takes.
		pause, takes time.Duration
		// The waiter comes after a delay, perhaps on the holder's connection.
		delay    time.Duration
		sameConn bool

		waited         time.Duration
		ended, refused bool
	}{
		"steady":           {responses: 1, pause: time.Second / 2, takes: 20 * time.Second, waited: 20 * time.Second},
		"in bursts":        {responses: 2, pause: 4 * time.Second, takes: 20 * time.Second, waited: 20 * time.Second},
		"too slow":         {responses: 1, pause: time.Second, takes: never, waited: time.Minute, refused: true},
		"its own call":     {responses: 1, pause: time.Second, takes: never, sameConn: true, waited: 7 * time.Second, refused: true},
		"stopped":          {responses: 1, pause: never, takes: never, waited: 10 * time.Second, ended: true},
		"only seems to":    {responses: 1, pause: time.Second / 2, takes: never, delay: readerGrace, waited: time.Second, ended: true},
		"hoarder":          {responses: 3, pause: never, takes: never, waited: time.Second, ended: true},
		"hoarder in queue": {responses: 1, queued: 20, pause: never, takes: never, waited: time.Second, ended: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := NewPool(Options{Limit: 1000, Patience: 7 * time.Second, ExtraPatience: 53 * time.Second, ReaderStallAfter: 10 * time.Second})
			holder := newClient("holder")
			defer func() { _ = holder.Conn.Close() }()
			for range c.responses {
				held(t, p, holder, 720/int64(c.responses)).Sent()
			}
			for range c.queued {
				ask(t.Context(), p, holder, 720)
			}
			time.Sleep(c.delay)
			holder.Conn.carry(strideBytes)
			waiter := newClient("waiter")
			if c.sameConn {
				waiter = holder
			}
			_, answer := ask(t.Context(), p, waiter, 300)
			var waited time.Duration
			for len(answer) == 0 {
				time.Sleep(searchInterval)
				waited += searchInterval
				if waited%c.pause == 0 {
					holder.Conn.carry(strideBytes)
				}
				if waited == c.takes {
					_ = holder.Conn.Close()
				}
				synctest.Wait()
			}
			err := <-answer
			ended := p.Evictions() > 0
			if waited < c.waited || waited > c.waited+searchInterval || ended != c.ended || errors.Is(err, errNoRoom) != c.refused {
				t.Errorf("%s: got %v after %v, and the holder was ended: %v", name, err, waited, ended)
			}
		})
	}
}
