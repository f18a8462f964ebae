// Package storetest is the contract of store.Store, as tests that every
// implementation must pass.
package storetest

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// Open returns an empty store, and a function that cuts its power and returns
// what restarts.
type Open func(t *testing.T) (s store.Store, crash func() store.Store)

// Run checks the contract.
func Run(t *testing.T, open Open) {
	for name, test := range map[string]func(*testing.T, store.Store, func() store.Store){
		"a batch applies in order, whole, at commit":     batchesApplyWhole,
		"a range is deleted in its place in the batch":   rangesAreDeletedInOrder,
		"an empty value is not a missing row":            emptyValuesExist,
		"an iterator keeps to its bounds":                iteratorsKeepBounds,
		"many keys are found at once":                    manyKeysAreFound,
		"readers keep the moment at which they opened":   readersAreIsolated,
		"a crash keeps what was flushed":                 crashKeepsFlushed,
		"a replacement switches everything, durably":     replacementSwitches,
		"a replacement that is not installed is nothing": replacementDiscarded,
	} {
		t.Run(name, func(t *testing.T) {
			s, crash := open(t)
			test(t, s, crash)
		})
	}
}

// T is what the helpers need of a test, whether plain or a property.
type T interface {
	Helper()
	Fatal(args ...any)
}

// Dump returns every row as "key=value", in order, separated by spaces.
func Dump(t T, r store.Reader) string {
	t.Helper()
	it, err := r.Scan(nil, nil)
	must(t, err)
	return drain(t, it)
}

// Write commits rows given as "key=value".
func Write(t T, s store.Store, rows ...string) {
	t.Helper()
	b := s.NewBatch()
	for _, row := range rows {
		key, value, _ := strings.Cut(row, "=")
		b.Set([]byte(key), []byte(value))
	}
	must(t, b.Commit())
}

func drain(t T, it store.Iterator) string {
	t.Helper()
	var rows []string
	for ok := it.First(); ok; ok = it.Next() {
		rows = append(rows, string(it.Key())+"="+string(it.Value()))
	}
	must(t, it.Close())
	return strings.Join(rows, " ")
}

func must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, what, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

func get(t *testing.T, read func([]byte) ([]byte, error), key string) string {
	t.Helper()
	value, err := read([]byte(key))
	must(t, err)
	if value == nil {
		return "missing"
	}
	return string(value)
}

func batchesApplyWhole(t *testing.T, s store.Store, _ func() store.Store) {
	Write(t, s, "a=1", "b=1", "c=1", "d=1", "e=1", "f=1")
	b := s.NewBatch()
	b.Delete([]byte("a"))
	b.Delete([]byte("c"))
	b.DeleteSized([]byte("f"), 100)
	key := []byte("c")
	value := []byte("2")
	b.Set(key, value)
	key[0] = 'x'
	value[0] = 'x'
	expect(t, "before commit", Dump(t, s), "a=1 b=1 c=1 d=1 e=1 f=1")
	must(t, b.Commit())
	expect(t, "after commit", Dump(t, s), "b=1 c=2 d=1 e=1")
}

func rangesAreDeletedInOrder(t *testing.T, s store.Store, _ func() store.Store) {
	Write(t, s, "a=1", "b=1", "e=1")
	b := s.NewBatch()
	b.SetLater(2, func(rows store.Rows) { rows.Set([]byte("c"), []byte("1")) })
	b.DeleteRange([]byte("b"), []byte("e"))
	b.Set([]byte("d"), []byte("2"))
	must(t, b.Commit())
	expect(t, "after commit", Dump(t, s), "a=1 d=2 e=1")
}

func emptyValuesExist(t *testing.T, s store.Store, _ func() store.Store) {
	Write(t, s, "b=")
	must(t, s.Flush())
	snapshot := s.Snapshot()
	for _, read := range []func([]byte) ([]byte, error){s.Get, s.GetDurable, snapshot.Get} {
		expect(t, "empty row", get(t, read, "b"), "")
		expect(t, "no row", get(t, read, "a"), "missing")
	}
	must(t, snapshot.Close())
}

func iteratorsKeepBounds(t *testing.T, s store.Store, _ func() store.Store) {
	Write(t, s, "a=", "b=", "d=", "f=")
	it, err := s.Scan([]byte("b"), []byte("f"))
	must(t, err)
	at := func(ok bool) string {
		if !ok {
			return "end"
		}
		return string(it.Key())
	}
	for key, want := range map[string][2]string{
		"a": {"b", "end"}, "b": {"b", "end"}, "c": {"d", "b"}, "d": {"d", "b"}, "e": {"end", "d"}, "z": {"end", "d"},
	} {
		expect(t, "SeekGE "+key, at(it.SeekGE([]byte(key))), want[0])
		expect(t, "SeekLT "+key, at(it.SeekLT([]byte(key))), want[1])
	}
	for key, want := range map[string]string{"b": "b", "bb": "end", "c": "end", "d": "d"} {
		expect(t, "Find "+key, at(it.Find([]byte(key))), want)
	}
	expect(t, "walk", drain(t, it), "b= d=")
}

func manyKeysAreFound(t *testing.T, s store.Store, _ func() store.Store) {
	const count = 1009
	var keys [][]byte
	var rows, want []string
	for i := range count {
		key := fmt.Sprintf("e%d", i*7%count)
		keys = append(keys, []byte(key))
		want = append(want, "")
		if i%3 != 0 {
			rows = append(rows, key+"=of "+key)
			want[i] = "of " + key
		}
	}
	Write(t, s, rows...)
	must(t, s.Flush())
	it, err := s.Scan([]byte("e"), []byte("f"))
	must(t, err)
	Write(t, s, "e0=too late")
	got := make([]string, count)
	it.FindEach(keys, func(i int, value []byte) { got[i] += string(value) })
	must(t, it.Close())
	expect(t, "values", strings.Join(got, ","), strings.Join(want, ","))
}

func readersAreIsolated(t *testing.T, s store.Store, _ func() store.Store) {
	Write(t, s, "a=1")
	snapshot := s.Snapshot()
	it, err := s.Scan(nil, nil)
	must(t, err)
	Write(t, s, "a=2", "b=2")
	must(t, s.Flush())
	must(t, stage(t, s, "c").Install())
	expect(t, "iterator", drain(t, it), "a=1")
	expect(t, "snapshot", Dump(t, snapshot), "a=1")
	expect(t, "snapshot's Get", get(t, snapshot.Get, "a"), "1")
	must(t, snapshot.Close())
}

func crashKeepsFlushed(t *testing.T, s store.Store, crash func() store.Store) {
	Write(t, s, "a=1")
	expect(t, "durable before any flush", get(t, s.GetDurable, "a"), "missing")
	must(t, s.Flush())
	Write(t, s, "a=2", "b=2")
	expect(t, "durable", get(t, s.GetDurable, "a"), "1")
	expect(t, "after the crash", Dump(t, crash()), "a=1")
}

func stage(t *testing.T, s store.Store, keys ...string) store.Replacement {
	t.Helper()
	r, err := s.Replace()
	must(t, err)
	for _, key := range keys {
		must(t, r.Add([]byte(key), []byte("new")))
	}
	must(t, r.Seal())
	return r
}

func replacementSwitches(t *testing.T, s store.Store, crash func() store.Store) {
	Write(t, s, "a=old", "c=old")
	must(t, s.Flush())
	r := stage(t, s, "b", "c")
	Write(t, s, "z=old")
	expect(t, "staged", Dump(t, s), "a=old c=old z=old")
	must(t, r.Install())
	r.Discard()
	expect(t, "installed", Dump(t, s), "b=new c=new")
	expect(t, "durable", get(t, s.GetDurable, "c"), "new")
	s = crash()
	expect(t, "after a crash", Dump(t, s), "b=new c=new")
	must(t, stage(t, s).Install())
	expect(t, "replaced by nothing", Dump(t, s), "")
}

func replacementDiscarded(t *testing.T, s store.Store, _ func() store.Store) {
	Write(t, s, "a=old")
	r, err := s.Replace()
	must(t, err)
	must(t, r.Add([]byte("b"), nil))
	if err := r.Add([]byte("b"), nil); !errors.Is(err, store.ErrUnordered) {
		t.Errorf("adding a key twice: %v", err)
	}
	if err := r.Install(); !errors.Is(err, store.ErrUnsealed) {
		t.Errorf("installing before sealing: %v", err)
	}
	r.Discard()
	expect(t, "after Discard", Dump(t, s), "a=old")
}
