package lease

import "iter"

// From yields in order the live leases whose IDs are at least id.
func (v *View) From(id int64) iter.Seq[Lease] {
	return func(yield func(Lease) bool) {
		for l := range v.leases.From(id) {
			if !yield(Lease(l)) {
				return
			}
		}
	}
}

// KeyCount returns how many keys are attached to a lease.
func (v *View) KeyCount(id int64) int {
	from, to := v.attached(id)
	return to - from
}

// KeysAfter yields a lease's keys in order, but for the first few. They must not
// be modified.
func (v *View) KeysAfter(id int64, skipped int) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		from, to := v.attached(id)
		for a := range v.keys.Slice(from+min(skipped, to-from), to) {
			if !yield(a.key) {
				return
			}
		}
	}
}
