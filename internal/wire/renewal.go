package wire

import (
	"encoding/binary"
	"iter"
	"slices"
)

// Renewal returns the command that renews the given leases.
func Renewal(ids []int64) Command {
	c := Command{Kind: LeaseRenew, Caller: Caller{System: true}, Body: make([]byte, 0, 8*len(ids))}
	c.AddRenewals(ids)
	return c
}

// AddRenewals adds leases to a renewal, and returns how many it named before.
func (c *Command) AddRenewals(ids []int64) (before int) {
	before = len(c.Body) / 8
	for _, id := range ids {
		c.Body = binary.BigEndian.AppendUint64(c.Body, uint64(id))
	}
	return before
}

// RenewedIDs yields the leases that a renewal names.
func (c *Command) RenewedIDs() iter.Seq[int64] {
	return func(yield func(int64) bool) {
		for ids := c.Body; len(ids) >= 8; ids = ids[8:] {
			if !yield(int64(binary.BigEndian.Uint64(ids))) {
				return
			}
		}
	}
}

// OnlyRenews reports whether every command of the batch is a renewal.
func (f *Forward) OnlyRenews() bool {
	return !slices.ContainsFunc(f.Commands, func(c Command) bool { return c.Kind != LeaseRenew })
}

// Renewed is a leader's answer to renewals that a follower forwarded, once they have
// applied. It belongs to format 2.
type Renewed struct {
	// Origin names the process that waits for the answer.
	Origin   uint64
	Revision int64
	Results  []RenewalResult
}

// RenewalResult has a TTL for each lease of one command, or zero if it is gone.
type RenewalResult struct {
	Seq  uint64
	TTLs []int64
}

func (r *Renewed) size() (bytes int) {
	for _, result := range r.Results {
		bytes += 16 + 8*len(result.TTLs)
	}
	return bytes
}

func (r *Renewed) appendTo(b []byte) []byte {
	b = binary.BigEndian.AppendUint64(b, r.Origin)
	b = binary.AppendUvarint(b, uint64(r.Revision))
	b = binary.AppendUvarint(b, uint64(len(r.Results)))
	for _, result := range r.Results {
		b = binary.AppendUvarint(b, result.Seq)
		b = binary.AppendUvarint(b, uint64(len(result.TTLs)))
		for _, ttl := range result.TTLs {
			b = binary.AppendUvarint(b, uint64(ttl))
		}
	}
	return b
}

func (d *decoder) renewed() *Renewed {
	r := &Renewed{Origin: d.fixed(), Revision: d.int()}
	for range d.count(2) {
		result := RenewalResult{Seq: d.uint()}
		for range d.count(1) {
			result.TTLs = append(result.TTLs, d.int())
		}
		r.Results = append(r.Results, result)
	}
	return r
}
