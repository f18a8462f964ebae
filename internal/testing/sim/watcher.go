package sim

import (
	"cmp"
	"fmt"

	"github.com/tenure-db/tenure/internal/state/watch"
)

// watcher reads slowly, moves between members, and checks each response as it
// comes against the oracle's log.
type watcher struct {
	world  *world
	prefix string
	// cursor is the revision through which it has all its events.
	cursor  int64
	process *process
	stream  *watch.Stream
}

func (c *watcher) poll() {
	w := c.world
	defer w.after(w.upTo(400*ms), c.poll)
	if c.process == nil || !c.process.alive() || w.chance(0.1) {
		c.connect()
	}
	if c.process == nil || c.process.paused() {
		return
	}
	if w.chance(0.3) {
		c.stream.RequestProgress()
	}
	for range 1 + w.rand.IntN(8) {
		r, ok, err := c.stream.Next(pick(w, 1, 100, 1<<20))
		if !w.check(err) || ok && !c.take(r) {
			return
		}
	}
}

func (c *watcher) connect() {
	if c.process != nil {
		c.stream.Close()
	}
	c.process = c.world.anyProcess()
	if c.process != nil {
		c.stream = c.process.hub.NewStream()
		_, _, err := c.stream.Add(watch.Request{Key: []byte(cmp.Or(c.prefix, "\x00")), End: prefixEnd(c.prefix), Start: c.cursor + 1})
		c.world.check(err)
	}
}

// take reports whether the watcher goes on.
func (c *watcher) take(r watch.Response) bool {
	w := c.world
	if r.Compacted != 0 {
		w.note("watcher compacted", c.cursor, r.Compacted)
		if compacted := w.oracle.machine.View().KV.Compacted(); c.cursor+1 >= compacted {
			w.check(fmt.Errorf("watch: ended as compacted at revision %d, but history goes back to %d", c.cursor+1, compacted))
		}
		c.cursor = r.Compacted - 1
		c.connect()
		return false
	}
	if r.Revision < c.cursor {
		w.check(fmt.Errorf("watch: went back from revision %d to %d", c.cursor, r.Revision))
	}
	w.counts["watch event"] += len(r.Events)
	w.check(w.oracle.log.CheckWatch(c.prefix, c.cursor, r.Revision, w.decode(r.Events)))
	c.cursor = r.Revision
	return true
}
