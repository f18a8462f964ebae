package history

import (
	"strings"
	"testing"
)

func TestCheckNamesWhatIsWrongWithAHistory(t *testing.T) {
	log := Log{{Revision: 2, Key: "k", Value: "a"}, {Revision: 3, Key: "k", Value: "b"}, {Revision: 4, Key: "j", Value: "c"}}
	putA := Op{Kind: Put, Key: "k", Value: "a", Call: 1, Return: 2, Revision: 2, ModRevision: 2}
	putB := Op{Kind: Put, Key: "k", Value: "b", Call: 3, Return: 6, Revision: 3, ModRevision: 3}
	for name, c := range map[string]struct {
		log  Log
		ops  []Op
		want string
	}{
		"a read during a write sees either": {log, []Op{putA, putB, {Key: "k", Value: "a", ModRevision: 2, Revision: 2, Call: 4, Return: 5}}, ""},
		"an unanswered write may apply":     {log, []Op{putA, {Kind: Put, Key: "k", Value: "b", Call: 3}, {Key: "k", Value: "b", ModRevision: 3, Revision: 3, Call: 8, Return: 9}}, ""},
		"an unanswered write may vanish":    {log, []Op{putA, {Kind: Put, Key: "k", Value: "z", Call: 3}}, ""},
		"a stale value":                     {log, []Op{putA, putB, {Key: "k", Value: "a", ModRevision: 2, Revision: 3, Call: 7, Return: 8}}, "no order explains"},
		"a stale revision on another key":   {log, []Op{putA, putB, {Key: "x", Revision: 2, Call: 7, Return: 8}}, "began after"},
		"a lost write":                      {log[:1], []Op{putA, putB}, "durability"},
		"a repeated write":                  {append(log[:1:1], Event{Revision: 3, Key: "k", Value: "a"}), []Op{putA}, "at most once"},
		"a swap that lost and applied":      {log, []Op{{Kind: Swap, Key: "k", Value: "b", Revision: 3}}, "atomicity"},
		"a swap that should have lost":      {log, []Op{putA, {Kind: Swap, Key: "k", Value: "b", Expect: 1, Call: 3, Return: 4, Revision: 3, ModRevision: 3}}, "no order explains"},
	} {
		if err := c.log.Check(c.ops); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}

func TestCheckWatchWantsEachEventOnceAndInOrder(t *testing.T) {
	a, b, other := Event{Revision: 2, Key: "k1"}, Event{Revision: 4, Key: "k2"}, Event{Revision: 3, Key: "x"}
	log := Log{a, other, b}
	if err := log.CheckWatch("k", 1, 4, []Event{a, b}); err != nil {
		t.Error(err)
	}
	for _, got := range [][]Event{{a}, {b}, {b, a}, {a, a, b}, {a, other, b}} {
		if log.CheckWatch("k", 1, 4, got) == nil {
			t.Errorf("%v passed", got)
		}
	}
}
