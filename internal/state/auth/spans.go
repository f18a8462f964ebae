package auth

import (
	"slices"
	"sort"
	"strings"
)

// openEnd, as a range's end, means every key from its start onwards.
const openEnd = "\x00"

// span is the keys in [from, to). An empty to has no bound.
type span struct{ from, to string }

func validRange(key, end []byte) bool {
	return len(key) > 0 && (len(end) == 0 || string(end) == openEnd || string(key) < string(end))
}

func newSpan(key, end []byte) span {
	switch string(end) {
	case "":
		return span{string(key), string(key) + "\x00"}
	case openEnd:
		return span{from: string(key)}
	default:
		return span{string(key), string(end)}
	}
}

// spans ascend and neither overlap nor touch, so a range is covered by all of
// them together only if it is covered by one.
type spans []span

func merge(all []span) spans {
	slices.SortFunc(all, func(a, b span) int { return strings.Compare(a.from, b.from) })
	var merged spans
	for _, s := range all {
		if len(merged) == 0 {
			merged = append(merged, s)
			continue
		}
		switch last := &merged[len(merged)-1]; {
		case last.to == "":
			return merged
		case s.from > last.to:
			merged = append(merged, s)
		case s.to == "" || s.to > last.to:
			last.to = s.to
		}
	}
	return merged
}

// cover reports whether the spans hold every key of a range given as in the API.
func (ss spans) cover(key, end []byte) bool {
	i := sort.Search(len(ss), func(i int) bool { return ss[i].from > string(key) }) - 1
	if i < 0 {
		return false
	}
	to := ss[i].to
	return to == "" || (string(key) < to && string(end) != openEnd && string(end) <= to)
}
