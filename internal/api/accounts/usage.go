package accounts

// Usage is described by adminpb.Usage.
type Usage struct {
	Calls, ReceivedBytes, SentBytes, Nanos, Refusals int64
	Watchers, Leases                                 int64
}

func (u *Usage) add(more *Usage) {
	u.Calls += more.Calls
	u.ReceivedBytes += more.ReceivedBytes
	u.SentBytes += more.SentBytes
	u.Nanos += more.Nanos
	u.Refusals += more.Refusals
	u.Watchers += more.Watchers
	u.Leases += more.Leases
}

// measures are the ways in which an account can be heavy.
type measures [6]int64

func (u *Usage) measures() measures {
	return measures{u.Calls, u.ReceivedBytes + u.SentBytes, u.Nanos, u.Refusals, u.Watchers, u.Leases}
}

// largestShare returns the largest part of a total that u is, in any measure.
func (u *Usage) largestShare(total measures) float64 {
	var largest float64
	for m, amount := range u.measures() {
		largest = max(largest, float64(amount)/float64(max(total[m], 1)))
	}
	return largest
}

// traffic weighs calls and bytes together. A call costs a member about as much
// as sending some kibibytes does.
func (u *Usage) traffic() int64 { return u.Calls*4096 + u.ReceivedBytes + u.SentBytes }

// majority finds the value that has more than half of all the weight, if one
// has, by Boyer and Moore's vote. Otherwise it ends on any of the values.
type majority struct {
	value string
	lead  int64
	// weight is what the value has had since it took the lead, and so the least
	// that it has had in all.
	weight int64
}

func (m *majority) vote(value string, weight int64) {
	switch {
	case value == m.value:
		m.lead += weight
		m.weight += weight
	case weight <= m.lead:
		m.lead -= weight
	default:
		m.value = value
		m.lead = weight - m.lead
		m.weight = weight
	}
}
