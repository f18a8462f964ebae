package ui

import (
	"bytes"
	"context"
	"math"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/tools/inspect"
)

// pagePatience ends a page early. Each large folder takes two requests, and etcd
// goes through a range's keys to count them.
const pagePatience = 2 * time.Second

// keyPage is part of what is under a prefix, with the keys that share their next
// segment gathered in a folder.
type keyPage struct {
	// Path leads to the prefix, a segment at a time.
	Path    []keyRow `json:"path"`
	Rows    []keyRow `json:"rows"`
	Total   int64    `json:"total"`
	Next    []byte   `json:"next,omitempty"`
	Current int64    `json:"current_revision"`
}

// keyRow is a key, or a folder of Keys keys. Its texts are those of inspect.Bytes.
type keyRow struct {
	Key string `json:"key"`
	// Name is the part of Key after the last slash of the prefix.
	Name     string `json:"name"`
	Keys     int64  `json:"keys,omitempty"`
	Version  int64  `json:"version,omitempty"`
	Modified int64  `json:"mod_revision,omitempty"`
}

func rowOf(key []byte, nameAt int) keyRow {
	return keyRow{Key: inspect.BytesOf(key).Text, Name: inspect.BytesOf(key[nameAt:]).Text}
}

// read asks the member for what it has, so that keys can be seen without a quorum.
func read(ctx context.Context, source inspect.Source, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, source.Timeout)
	defer cancel()
	r.Serializable = true
	response, err := pb.NewKVClient(source.ActiveConnection()).Range(ctx, r, grpc.MaxCallRecvMsgSize(math.MaxInt32))
	return response, rpctypes.Error(err)
}

// browser walks the keys under one prefix.
type browser struct {
	source   inspect.Source
	prefix   []byte
	revision int64
	page     keyPage
}

func (s *Server) keys(ctx context.Context, q *query) (any, error) {
	b := browser{prefix: q.bytes("prefix"), revision: q.revision()}
	from := q.from()
	var err error
	b.source, err = s.source(ctx, q)
	if err != nil {
		return nil, err
	}
	b.page = keyPage{Path: pathTo(b.prefix), Rows: []keyRow{}}
	first := slices.MaxFunc([][]byte{b.prefix, {0}}, bytes.Compare)
	all, err := b.count(ctx, first, b.prefix)
	if err != nil {
		return nil, err
	}
	b.page.Total = all.Count
	b.page.Current = all.Header.GetRevision()
	b.page.Next = slices.MaxFunc([][]byte{first, from}, bytes.Compare)
	for began := time.Now(); b.page.Next != nil && len(b.page.Rows) < pageRows && time.Since(began) < pagePatience; {
		if err := b.advance(ctx); err != nil {
			return nil, err
		}
	}
	return b.page, nil
}

// pathTo returns the folders that lead to a prefix or a key.
func pathTo(prefix []byte) []keyRow {
	path := []keyRow{}
	for start := 0; ; {
		folder := folderOf(prefix, start)
		if folder == nil {
			return path
		}
		path = append(path, rowOf(folder, start))
		start = len(folder)
	}
}

// folderOf returns a key up to the first slash after some bytes, or nil if it has
// none. A slash at the very start of a key does not count: most keys have one.
func folderOf(key []byte, after int) []byte {
	after = min(max(after, 1), len(key))
	slash := bytes.IndexByte(key[after:], '/')
	if slash < 0 {
		return nil
	}
	return key[:after+slash+1]
}

func endOf(prefix []byte) []byte { return []byte(clientv3.GetPrefixRangeEnd(string(prefix))) }

func (b *browser) count(ctx context.Context, from, prefix []byte) (*pb.RangeResponse, error) {
	return read(ctx, b.source, &pb.RangeRequest{Key: from, RangeEnd: endOf(prefix), Revision: b.revision, CountOnly: true})
}

// advance turns one batch of keys into rows, and moves Next past them.
func (b *browser) advance(ctx context.Context) error {
	batch, err := read(ctx, b.source, &pb.RangeRequest{
		Key: b.page.Next, RangeEnd: endOf(b.prefix), Revision: b.revision, KeysOnly: true, Limit: 4 * pageRows,
	})
	if err != nil {
		return err
	}
	nameAt := bytes.LastIndexByte(b.prefix, '/') + 1
	kvs := batch.Kvs
	for len(kvs) > 0 && len(b.page.Rows) < pageRows {
		kv := kvs[0]
		folder := folderOf(kv.Key, len(b.prefix))
		if folder == nil {
			row := rowOf(kv.Key, nameAt%len(kv.Key)) // A key that is the prefix itself shows in full.
			row.Version = kv.Version
			row.Modified = kv.ModRevision
			b.page.Rows = append(b.page.Rows, row)
			b.page.Next = slices.Concat(kv.Key, []byte{0})
			kvs = kvs[1:]
			continue
		}
		inside := slices.IndexFunc(kvs, func(kv *mvccpb.KeyValue) bool { return !bytes.HasPrefix(kv.Key, folder) })
		if inside < 0 {
			inside = len(kvs)
		}
		row := rowOf(folder, nameAt)
		row.Keys = int64(inside)
		kvs = kvs[inside:]
		if len(kvs) == 0 && batch.More {
			whole, err := b.count(ctx, folder, folder)
			if err != nil {
				return err
			}
			row.Keys = max(whole.Count, 1)
		}
		b.page.Rows = append(b.page.Rows, row)
		b.page.Next = endOf(folder)
	}
	if len(kvs) == 0 && !batch.More {
		b.page.Next = nil
	}
	return nil
}
