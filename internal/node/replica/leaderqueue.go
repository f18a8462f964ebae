package replica

import (
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// entriesInPipeline is how many full entries fill the pipeline.
	entriesInPipeline = 4
	maxEntryCommands  = 1024
	// smallInEntry is how many of the largest commands that count as small fill
	// an entry.
	smallInEntry = 64
	// maxQueuedBytes is far above what the members' windows let through together,
	// but members of an older release have none. Beyond it, commands are dropped
	// and time out where they came from.
	maxQueuedBytes = 128 << 20
)

// leaderQueue holds the commands that wait for a place in the log. Renewals go
// first, so that no load can starve them. Small commands come next, so that they
// do not wait for megabytes, but leave half of each entry to the large ones.
type leaderQueue struct {
	// entryBytes is the size at which an entry takes no more commands.
	entryBytes int
	ticks      int

	renewals, small, large, reconfigs commandList
}

// pipelineRoom says which commands the next entry may take. Renewals always fit.
type pipelineRoom struct{ small, large bool }

// commandList is commands in the order of their arrival.
type commandList struct {
	items []queuedCommand
	bytes int
}

type queuedCommand struct {
	wire.Command
	tick int // Of its arrival.
}

func (q *leaderQueue) bytes() int {
	return q.renewals.bytes + q.small.bytes + q.large.bytes + q.reconfigs.bytes
}

func (q *leaderQueue) isSmall(c *wire.Command) bool { return len(c.Body) <= q.entryBytes/smallInEntry }

func (q *leaderQueue) add(c wire.Command) {
	var list *commandList
	switch {
	case c.Kind == wire.LeaseRenew:
		list = &q.renewals
	case c.Kind.Reconfigures():
		list = &q.reconfigs
	case q.isSmall(&c):
		list = &q.small
	default:
		list = &q.large
	}
	if list.bytes < maxQueuedBytes {
		list.items = append(list.items, queuedCommand{c, q.ticks})
		list.bytes += c.Size()
	}
}

// tick drops the commands that have waited so many ticks that nobody waits for them.
func (q *leaderQueue) tick(patience int) {
	q.ticks++
	for _, list := range []*commandList{&q.renewals, &q.small, &q.large, &q.reconfigs} {
		stale := 0
		for stale < len(list.items) && q.ticks-list.items[stale].tick > patience {
			stale++
		}
		list.drop(stale)
	}
}

// ready reports whether nextBatch has anything to take, and whether it has a whole
// entry's worth.
func (q *leaderQueue) ready(room pipelineRoom) (waiting, fillsEntry bool) {
	count := len(q.renewals.items)
	size := q.renewals.bytes
	if room.small {
		count += len(q.small.items)
		size += q.small.bytes
	}
	if room.large {
		count += len(q.large.items)
		size += q.large.bytes
	}
	return count > 0, count >= maxEntryCommands || size >= q.entryBytes
}

// nextBatch takes one entry's worth.
func (q *leaderQueue) nextBatch(room pipelineRoom) []wire.Command {
	count := len(q.renewals.items) + len(q.small.items) + len(q.large.items)
	batch := make([]wire.Command, 0, min(count, maxEntryCommands))
	size := 0
	take := func(list *commandList, upToBytes, upToCommands int) {
		taken := 0
		for taken < len(list.items) && len(batch) < upToCommands && size < upToBytes {
			batch = append(batch, list.items[taken].Command)
			size += list.items[taken].Size()
			taken++
		}
		list.drop(taken)
	}
	take(&q.renewals, q.entryBytes, maxEntryCommands)
	if room.small {
		take(&q.small, q.entryBytes/2, maxEntryCommands/2)
	}
	if room.large {
		take(&q.large, q.entryBytes, maxEntryCommands)
	}
	if room.small {
		take(&q.small, q.entryBytes, maxEntryCommands)
	}
	return batch
}

func (q *leaderQueue) nextReconfig() (change wire.Command, ok bool) {
	if len(q.reconfigs.items) == 0 {
		return wire.Command{}, false
	}
	change = q.reconfigs.items[0].Command
	q.reconfigs.drop(1)
	return change, true
}

// drop removes the oldest commands.
func (l *commandList) drop(count int) {
	for i := range count {
		l.bytes -= l.items[i].Size()
	}
	if count == len(l.items) {
		l.items = emptied(l.items)
		return
	}
	clear(l.items[:count])
	l.items = l.items[count:]
}
