package audit

// eventBytes is about what an event takes in memory, without its texts.
const eventBytes = 256

// batch holds events until they are written. They are encoded only then, all in
// a row, which costs less than it would in the midst of each request.
type batch struct {
	events []Event
	// keys holds the events' keys, which would otherwise keep their requests alive.
	keys  []byte
	bytes int
}

// add copies an event, unless that would take the batch past queueBytes.
func (b *batch) add(e *Event) bool {
	// One byte more than a line shows tells that a key was cut.
	key := e.Key[:min(len(e.Key), maxTextBytes+1)]
	end := e.End[:min(len(e.End), maxTextBytes+1)]
	size := eventBytes + len(key) + len(end) + len(e.Client.User) + len(e.Client.Certificate) + len(e.Client.Agent)
	for _, d := range e.Details {
		size += len(d.Value)
	}
	if b.bytes+size > queueBytes {
		return false
	}
	b.bytes += size
	b.events = append(b.events, *e)
	kept := &b.events[len(b.events)-1]
	kept.Key = b.keep(key)
	kept.End = b.keep(end)
	return true
}

func (b *batch) keep(key []byte) []byte {
	b.keys = append(b.keys, key...)
	return b.keys[len(b.keys)-len(key):]
}

// emptied returns an empty batch with the same buffers, unless a burst made them large.
func (b *batch) emptied() batch {
	if b.bytes > queueBytes/4 {
		return batch{}
	}
	clear(b.events)
	return batch{events: b.events[:0], keys: b.keys[:0]}
}
