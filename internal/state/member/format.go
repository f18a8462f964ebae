package member

import (
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// RaiseFormat returns the cluster at the given format, unless it is there already.
func (c *Cluster) RaiseFormat(b store.Batch, format uint32) *Cluster {
	if format <= c.Format {
		return c
	}
	next := c.clone()
	next.Format = format
	next.Save(b)
	return next
}

// Greetings gives what a member said of itself on connecting, or false if it is
// out of touch. That is not kept in the log, because a member can go back to an
// older release, which would not take its word back.
type Greetings func(id uint64) (wire.Hello, bool)

// Blockers are the members that keep a cluster from a format.
type Blockers struct {
	// Old members run a release that lacks the format, Holding members were told
	// to keep the way back open, and of Unreachable members neither is known.
	Old, Holding, Unreachable []Member
}

// None reports whether the cluster can be raised.
func (b Blockers) None() bool { return len(b.Old)+len(b.Holding)+len(b.Unreachable) == 0 }

// Blockers returns the members, learners included, that stand in the way of a format.
func (c *Cluster) Blockers(format uint32, greetings Greetings) Blockers {
	var b Blockers
	for _, m := range c.Members {
		switch hello, connected := greetings(m.ID); {
		case !connected:
			b.Unreachable = append(b.Unreachable, m)
		case hello.Format < format:
			b.Old = append(b.Old, m)
		case hello.HoldFormat:
			b.Holding = append(b.Holding, m)
		}
	}
	return b
}

// NextFormat returns the newest format that nobody blocks, or false if the
// cluster has to stay where it is.
func (c *Cluster) NextFormat(greetings Greetings) (uint32, bool) {
	for format := wire.NewestFormat; format > c.Format; format-- {
		if c.Blockers(format, greetings).None() {
			return format, true
		}
	}
	return 0, false
}
