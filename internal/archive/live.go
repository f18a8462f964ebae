package archive

import (
	"context"
	"hash/maphash"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
)

// rowSet is a set of a history's rows, in one bit each.
type rowSet []uint64

func (s rowSet) has(row int) bool { return row/64 < len(s) && s[row/64]&(1<<(row%64)) != 0 }

func (s rowSet) remove(row int) { s[row/64] &^= 1 << (row % 64) }

func (s *rowSet) add(row int) {
	for row/64 >= len(*s) {
		*s = append(*s, 0)
	}
	(*s)[row/64] |= 1 << (row % 64)
}

func (s rowSet) empty() bool {
	return !slices.ContainsFunc(s, func(word uint64) bool { return word != 0 })
}

// liveRows says which rows were their keys' current versions, at some revisions.
type liveRows struct {
	at map[int64]rowSet
	// keys counts the keys at the last of the revisions, and leases holds those that they have.
	keys   int
	leases map[int64]bool
}

// findLive reads the history once. It holds 32 bytes for each live key, however
// long that is, because it knows keys by a random 128-bit hash.
func (h *history) findLive(ctx context.Context, revisions ...int64) (*liveRows, error) {
	type version struct {
		row   int
		lease int64
	}
	seeds := [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}
	versions := map[[2]uint64]version{}
	found := &liveRows{at: map[int64]rowSet{}, leases: map[int64]bool{}}
	ahead := slices.Compact(slices.Sorted(slices.Values(revisions)))
	var live rowSet
	err := h.rows(ctx, "finding live keys", slices.Max(revisions), func(row int, c etcdfile.Change) error {
		for ; len(ahead) > 0 && ahead[0] < c.Revision; ahead = ahead[1:] {
			found.at[ahead[0]] = slices.Clone(live)
		}
		key, lease := keyAndLease(c.KeyValue)
		id := [2]uint64{maphash.Bytes(seeds[0], key), maphash.Bytes(seeds[1], key)}
		if previous, ok := versions[id]; ok {
			live.remove(previous.row)
		}
		if c.Delete {
			delete(versions, id)
		} else {
			versions[id] = version{row: row, lease: lease}
			live.add(row)
		}
		return nil
	})
	for _, revision := range ahead {
		found.at[revision] = live
	}
	found.keys = len(versions)
	for _, v := range versions {
		if v.lease != 0 {
			found.leases[v.lease] = true
		}
	}
	return found, err
}

// keyAndLease looks into an encoded mvccpb.KeyValue without copying its value.
func keyAndLease(keyValue []byte) (key []byte, lease int64) {
	const keyField, leaseField = 1, 6
	for len(keyValue) > 0 {
		field, _, size := protowire.ConsumeField(keyValue)
		if size < 0 {
			break
		}
		// Both tags take one byte.
		switch field {
		case keyField:
			key, _ = protowire.ConsumeBytes(keyValue[1:])
		case leaseField:
			id, _ := protowire.ConsumeVarint(keyValue[1:])
			lease = int64(id)
		}
		keyValue = keyValue[size:]
	}
	return key, lease
}
