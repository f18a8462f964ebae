package lease

import (
	"encoding/binary"
	"unique"
)

// Act says when, through which member and for whom a change is made. It is kept
// for operators to read, and never affects a deadline.
type Act struct {
	// UnixMillis is the leader's time of day. Zero means that the act is not known.
	UnixMillis int64
	// Member took the request. It is zero for an expiry.
	Member uint64
	// Client is an encoded wire.Client, or empty.
	Client string
}

// Attribute names the act that the changes from now on belong to. Changes under
// an act with no time leave no record, so their rows are those of format 1.
func (t *Table) Attribute(act Act) { t.act = act }

// Life is what has happened to a lease. It is immutable. Zero times are unknown.
type Life struct {
	grantedMillis int64
	grantedMember uint64
	// Most leases come from a few clients, so they share the description.
	grantedClient unique.Handle[string]

	// RenewedMillis and RenewedMember describe the last renewal.
	RenewedMillis int64
	RenewedMember uint64
	// LeastMicros is the least time that was left at any renewal, which came at
	// LeastMillis. It is negative if the lease was overdue.
	LeastMicros, LeastMillis int64
}

func newLife(granted Act) *Life {
	return &Life{grantedMillis: granted.UnixMillis, grantedMember: granted.Member, grantedClient: unique.Make(granted.Client)}
}

// Granted describes the grant.
func (l *Life) Granted() Act {
	return Act{UnixMillis: l.grantedMillis, Member: l.grantedMember, Client: l.grantedClient.Value()}
}

// renewed returns a copy of l, which may be nil, with a renewal added.
func (l *Life) renewed(act Act, leftMicros int64) *Life {
	if l == nil {
		l = newLife(Act{})
	}
	next := *l
	if l.RenewedMillis == 0 || leftMicros < l.LeastMicros {
		next.LeastMicros = leftMicros
		next.LeastMillis = act.UnixMillis
	}
	next.RenewedMillis = act.UnixMillis
	next.RenewedMember = act.Member
	return &next
}

func (l *Life) appendTo(b []byte) []byte {
	b = l.Granted().appendTo(b)
	b = binary.AppendVarint(b, l.RenewedMillis)
	if l.RenewedMillis == 0 {
		return b
	}
	b = binary.BigEndian.AppendUint64(b, l.RenewedMember)
	b = binary.AppendVarint(b, l.LeastMicros)
	return binary.AppendVarint(b, l.LeastMillis)
}

func (f *fields) life() *Life {
	l := newLife(f.act())
	l.RenewedMillis = f.int()
	if l.RenewedMillis != 0 {
		l.RenewedMember = f.fixed()
		l.LeastMicros = f.int()
		l.LeastMillis = f.int()
	}
	return l
}

func (a Act) appendTo(b []byte) []byte {
	b = binary.AppendVarint(b, a.UnixMillis)
	b = binary.BigEndian.AppendUint64(b, a.Member)
	return appendBytes(b, a.Client)
}

func (f *fields) act() Act {
	return Act{UnixMillis: f.int(), Member: f.fixed(), Client: string(f.bytes())}
}
