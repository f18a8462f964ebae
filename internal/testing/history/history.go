// Package history judges what clients saw against the events that the cluster
// recorded. The simulator and the tests of real processes share it.
package history

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/anishathalye/porcupine"
)

// Kind is the kind of an operation.
type Kind int

const (
	// Get is a linearizable read of one key.
	Get Kind = iota
	// Put writes a value that no other operation writes.
	Put
	// Swap is a Put that happens only if the key's mod revision is Expect.
	Swap
)

// Op is one call by a client. The keys of operations are never deleted.
type Op struct {
	Kind         Kind
	Key          string
	Expect       int64
	Call, Return time.Duration
	// Value is what was written or read, and ModRevision its revision.
	// ModRevision is zero for an absent key and for a Swap that lost.
	Value       string
	ModRevision int64
	// Revision is the one in the response's header, or zero if there was no
	// response and the outcome is unknown.
	Revision int64
}

// Event is one change of one key.
type Event struct {
	Revision   int64
	Key, Value string
	Deleted    bool
}

// Log is all of a cluster's events, in order.
type Log []Event

// Between returns the events under a prefix in the revisions (after, through].
func (l Log) Between(prefix string, after, through int64) (events []Event) {
	for _, e := range l[sort.Search(len(l), func(i int) bool { return l[i].Revision > after }):] {
		if e.Revision > through {
			break
		}
		if strings.HasPrefix(e.Key, prefix) {
			events = append(events, e)
		}
	}
	return events
}

// CheckWatch fails unless got is exactly what a watcher of the prefix is owed
// for the revisions (after, through].
func (l Log) CheckWatch(prefix string, after, through int64, got []Event) error {
	want := l.Between(prefix, after, through)
	for i := range max(len(want), len(got)) {
		if i >= len(want) || i >= len(got) || want[i] != got[i] {
			return fmt.Errorf("watch: from revision %d to %d, event %d should be %v and is %v",
				after+1, through, i, want[min(i, len(want)):min(i+1, len(want))], got[min(i, len(got)):min(i+1, len(got))])
		}
	}
	return nil
}

// Check fails unless the operations are linearizable and agree with the log.
func (l Log) Check(ops []Op) error {
	settled, err := l.settle(ops)
	if err != nil {
		return err
	}
	return errors.Join(checkRevisions(settled), checkRegisters(settled))
}

// settle holds each write against the log. It drops the operations that got no
// answer and left no trace, and fills in the outcome of those that did leave one.
func (l Log) settle(ops []Op) (settled []Op, err error) {
	type write struct{ key, value string }
	applied := map[write][]int64{}
	for _, e := range l {
		applied[write{e.Key, e.Value}] = append(applied[write{e.Key, e.Value}], e.Revision)
	}
	for _, op := range ops {
		at := applied[write{op.Key, op.Value}]
		switch answered := op.Revision != 0; {
		case op.Kind == Get:
		case len(at) > 1:
			return nil, fmt.Errorf("at most once: %+v applied at revisions %v", op, at)
		case answered && op.ModRevision != 0 && !slices.Contains(at, op.ModRevision):
			return nil, fmt.Errorf("durability: %+v was acknowledged, but the log has it at %v", op, at)
		case answered && op.ModRevision == 0 && len(at) > 0:
			return nil, fmt.Errorf("atomicity: %+v lost its comparison, but applied at %v", op, at)
		case !answered && len(at) == 1:
			op.Revision = at[0]
			op.ModRevision = at[0]
			op.Return = math.MaxInt64
		}
		if op.Revision != 0 {
			settled = append(settled, op)
		}
	}
	return settled, nil
}

// checkRevisions covers the order across keys: no call is answered from a
// revision older than one that was answered before it began.
func checkRevisions(ops []Op) error {
	byCall := slices.SortedFunc(slices.Values(ops), func(a, b Op) int { return cmp.Compare(a.Call, b.Call) })
	byReturn := slices.SortedFunc(slices.Values(ops), func(a, b Op) int { return cmp.Compare(a.Return, b.Return) })
	var newest Op
	for _, op := range byCall {
		for ; len(byReturn) > 0 && byReturn[0].Return < op.Call; byReturn = byReturn[1:] {
			if byReturn[0].Revision > newest.Revision {
				newest = byReturn[0]
			}
		}
		wrote := op.Kind != Get && op.ModRevision != 0
		if op.Revision < newest.Revision || (wrote && op.Revision == newest.Revision) {
			return fmt.Errorf("linearizability: %+v began after %+v had returned", op, newest)
		}
	}
	return nil
}

type register struct {
	value       string
	modRevision int64
}

var registerModel = porcupine.Model{
	Init: func() any { return register{} },
	Step: func(state, input, _ any) (bool, any) {
		r := state.(register)
		op := input.(*Op)
		next := register{op.Value, op.ModRevision}
		switch {
		case op.Kind == Get:
			return next == r, r
		case op.Kind == Swap && op.ModRevision == 0:
			return r.modRevision != op.Expect, r
		case op.Kind == Swap:
			return r.modRevision == op.Expect, next
		default:
			return r.modRevision < op.ModRevision, next
		}
	},
}

func checkRegisters(ops []Op) error {
	byKey := map[string][]porcupine.Operation{}
	var keys []string
	for i := range ops {
		op := &ops[i]
		if byKey[op.Key] == nil {
			keys = append(keys, op.Key)
		}
		byKey[op.Key] = append(byKey[op.Key], porcupine.Operation{Input: op, Call: int64(op.Call), Return: int64(op.Return)})
	}
	for _, key := range keys {
		if !porcupine.CheckOperations(registerModel, byKey[key]) {
			return fmt.Errorf("linearizability: no order explains the %d operations on %q", len(byKey[key]), key)
		}
	}
	return nil
}
