package wire

import (
	"encoding/binary"
	"fmt"
)

// The flags of a command.
const (
	callerIsSystem = 1 << iota
	callerIsUser
	knownFlags = callerIsSystem | callerIsUser
)

// A command's TTL and client are marked in its kind and lead its body. A leader of
// format 1 passes both on untouched, whereas it would misread whatever followed a new flag.
const (
	kindHasTTL        = 0x80
	kindHasClient     = 0x40
	ttlBytes          = 8 + 8
	clientLengthBytes = 2
)

// formatHasTime marks, in its first byte, an entry that has the time of day.
const formatHasTime = 0x80

// minCommandBytes is two fixed IDs and four one-byte fields.
const minCommandBytes = 20

// Size is an upper bound on the bytes that the command takes when encoded.
func (c *Command) Size() int {
	return minCommandBytes + 3*binary.MaxVarintLen64 + ttlBytes + len(c.Client) + len(c.Caller.User) + len(c.Body)
}

// Marshal encodes the entry. The first byte is its format, so a release that is
// too old stops there, instead of refusing a command that the others carry out.
func (e *Entry) Marshal() []byte {
	size := 1 + 5*binary.MaxVarintLen64
	for i := range e.Commands {
		size += e.Commands[i].Size()
	}
	b := append(make([]byte, 0, size), byte(e.Format()))
	if e.UnixMillis != 0 {
		b[0] |= formatHasTime
		b = binary.AppendUvarint(b, uint64(e.UnixMillis))
	}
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
	first := d.byte()
	if format := uint32(first &^ formatHasTime); format < Format1 || format > NewestFormat {
		return fmt.Errorf("the entry has format %d, and this release supports up to %d: %w", format, NewestFormat, ErrMalformed)
	}
	if first&formatHasTime != 0 {
		e.UnixMillis = d.int()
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
		b = appendCommand(b, &commands[i])
	}
	return b
}

func appendCommand(b []byte, c *Command) []byte {
	b = binary.BigEndian.AppendUint64(b, c.Origin)
	b = binary.BigEndian.AppendUint64(b, c.Member)
	b = binary.AppendUvarint(b, c.Seq)
	kind := byte(c.Kind)
	bodyBytes := len(c.Body)
	if c.TTL != (TTL{}) {
		kind |= kindHasTTL
		bodyBytes += ttlBytes
	}
	if c.Client != "" {
		kind |= kindHasClient
		bodyBytes += clientLengthBytes + len(c.Client)
	}
	var flags byte
	if c.Caller.System {
		flags |= callerIsSystem
	}
	if c.Caller.User != "" || c.Caller.Stamp != 0 {
		flags |= callerIsUser
	}
	b = append(b, kind, flags)
	if flags&callerIsUser != 0 {
		b = appendBytes(b, c.Caller.User)
		b = binary.AppendUvarint(b, c.Caller.Stamp)
	}
	b = binary.AppendUvarint(b, uint64(bodyBytes))
	if kind&kindHasTTL != 0 {
		b = binary.BigEndian.AppendUint64(b, uint64(c.TTL.Micros))
		b = binary.BigEndian.AppendUint64(b, uint64(c.TTL.Lease))
	}
	if kind&kindHasClient != 0 {
		b = binary.BigEndian.AppendUint16(b, uint16(len(c.Client)))
		b = append(b, c.Client...)
	}
	return append(b, c.Body...)
}

func (d *decoder) commands(into []Command) []Command {
	for range d.count(minCommandBytes) {
		into = append(into, d.command())
	}
	return into
}

func (d *decoder) command() Command {
	c := Command{Origin: d.fixed(), Member: d.fixed(), Seq: d.uint()}
	kind := d.byte()
	c.Kind = Kind(kind &^ (kindHasTTL | kindHasClient))
	flags := d.byte()
	if flags&^knownFlags != 0 {
		d.fail()
	}
	c.Caller.System = flags&callerIsSystem != 0
	if flags&callerIsUser != 0 {
		c.Caller.User = string(d.bytes())
		c.Caller.Stamp = d.uint()
	}
	c.Body = d.bytes()
	if kind&kindHasTTL != 0 {
		body := decoder{rest: c.Body}
		c.TTL = TTL{Micros: int64(body.fixed()), Lease: int64(body.fixed())}
		c.Body = body.rest
		if body.failed || c.TTL.Micros <= 0 {
			d.fail()
		}
	}
	if kind&kindHasClient != 0 {
		body := decoder{rest: c.Body}
		length := uint64(body.byte())<<8 | uint64(body.byte())
		c.Client = string(body.take(length))
		c.Body = body.rest
		if body.failed || length == 0 || length > MaxClientBytes {
			d.fail()
		}
	}
	return c
}
