package mvcc

// Created returns the revision that created the key of a put.
func (e *Event) Created() int64 { return e.current.fields().create }

// Created returns the revision that created a key, or zero if it is not live. It
// reads nothing from the store.
func (v *View) Created(key []byte) int64 {
	r, live := v.live.Get(key)
	if !live {
		return 0
	}
	return r.fields().create
}
