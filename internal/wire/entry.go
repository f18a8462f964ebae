package wire

import (
	"encoding/binary"
	"fmt"
)

// entryLayout is the first byte of every entry.
const entryLayout = 1

const (
	callerIsSystem = 1 << iota
	callerIsUser
)

// minCommandBytes is two fixed IDs and four one-byte fields.
const minCommandBytes = 20

// Size is an upper bound on the bytes that the command takes when encoded.
func (c *Command) Size() int {
	return minCommandBytes + 3*binary.MaxVarintLen64 + len(c.Caller.User) + len(c.Body)
}

// Marshal encodes the entry.
func (e *Entry) Marshal() []byte {
	size := 1 + 4*binary.MaxVarintLen64
	for i := range e.Commands {
		size += e.Commands[i].Size()
	}
	b := append(make([]byte, 0, size), entryLayout)
	b = binary.AppendUvarint(b, uint64(e.ElapsedMicros))
	b = binary.AppendUvarint(b, uint64(e.ExpiryBudget))
	b = binary.AppendUvarint(b, uint64(e.QuotaBytes))
	return appendCommands(b, e.Commands)
}

// Unmarshal overwrites e, reusing its slice of commands. Empty data, which is
// what a new leader's first entry holds, gives an empty entry.
func (e *Entry) Unmarshal(data []byte) error {
	*e = Entry{Commands: e.Commands[:0]}
	if len(data) == 0 {
		return nil
	}
	d := decoder{rest: data}
	if layout := d.byte(); layout != entryLayout {
		return fmt.Errorf("entry layout %d is unknown to this release: %w", layout, ErrMalformed)
	}
	e.ElapsedMicros = d.int()
	e.ExpiryBudget = int(d.int())
	e.QuotaBytes = d.int()
	e.Commands = d.commands(e.Commands)
	return d.finish()
}

func appendCommands(b []byte, commands []Command) []byte {
	b = binary.AppendUvarint(b, uint64(len(commands)))
	for i := range commands {
		c := &commands[i]
		b = binary.BigEndian.AppendUint64(b, c.Origin)
		b = binary.BigEndian.AppendUint64(b, c.Member)
		b = binary.AppendUvarint(b, c.Seq)
		var flags byte
		if c.Caller.System {
			flags |= callerIsSystem
		}
		if c.Caller.User != "" || c.Caller.Stamp != 0 {
			flags |= callerIsUser
		}
		b = append(b, byte(c.Kind), flags)
		if flags&callerIsUser != 0 {
			b = binary.AppendUvarint(appendBytes(b, c.Caller.User), c.Caller.Stamp)
		}
		b = appendBytes(b, c.Body)
	}
	return b
}

func (d *decoder) commands(into []Command) []Command {
	for range d.count(minCommandBytes) {
		c := Command{Origin: d.fixed(), Member: d.fixed(), Seq: d.uint(), Kind: Kind(d.byte())}
		flags := d.byte()
		c.Caller.System = flags&callerIsSystem != 0
		if flags&callerIsUser != 0 {
			c.Caller.User, c.Caller.Stamp = string(d.bytes()), d.uint()
		}
		c.Body = d.bytes()
		into = append(into, c)
	}
	return into
}

// Renewal returns the command that renews the given leases.
func Renewal(ids []int64) Command {
	body := make([]byte, 0, 8*len(ids))
	for _, id := range ids {
		body = binary.BigEndian.AppendUint64(body, uint64(id))
	}
	return Command{Kind: LeaseRenew, Caller: Caller{System: true}, Body: body}
}
