package mvcc

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"
)

// A trial runs the same requests on a Writer and on the model.
type trial struct {
	*fixture
	requests
	// Every view published, each with the model as it was then.
	views  []*View
	models []*model
	// reported counts the model's changes that Publish has returned.
	reported int
	// unfinished holds the checks that must wait for the batch to be published.
	unfinished []func()
}

func TestKeysBehaveAsTheModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := &trial{
			fixture:  newFixture(t, rapid.SampledFrom([]int64{0, 500, 5000, 1 << 20}).Draw(t, "cache")),
			requests: requests{rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)), &model{revision: 1, compacted: -1}},
		}
		r.bulkKeys = rapid.SampledFrom([]int{0, 1, 3}).Draw(t, "bulkKeys")
		r.reopen()
		for range rapid.IntRange(1, 20).Draw(t, "batches") {
			for range r.IntN(12) {
				r.change()
			}
			r.publish()
			switch r.IntN(8) {
			case 0, 1:
				r.sweep()
			case 2:
				r.reopen()
			case 3:
				r.exportAndImport()
			}
			r.check(r.w.View(), r.model, false)
			old := r.IntN(len(r.views))
			r.check(r.views[old], r.models[old], true)
		}
		r.sweep()
		if stored, want := r.storedRows(), len(r.model.rows()); stored != [2]int{want, want} {
			t.Fatalf("the store has %v event and key rows, want %d of each", stored, want)
		}
	})
}

func (r *trial) same(request, got, want proto.Message, gotErr, wantErr error) {
	r.t.Helper()
	if !errors.Is(gotErr, wantErr) || gotErr == nil && !proto.Equal(got, want) {
		r.t.Fatalf("%T %v\n got %v, %v\nwant %v, %v", request, request, got, gotErr, want, wantErr)
	}
}

func (r *trial) change() {
	switch kind := r.IntN(16); {
	case kind == 0:
		revision, want := r.revision(), error(nil)
		if want = r.model.readable(revision); revision <= r.model.compacted {
			want = rpctypes.ErrGRPCCompacted
		} else if want == nil {
			r.model.compacted = revision
		}
		r.same(&pb.CompactionRequest{Revision: revision}, nil, nil, r.w.Compact(revision), want)
	case kind == 1:
		request := r.delete()
		got, err := r.w.DeleteRange(r.in, request)
		r.same(request, got, r.model.delete(r.model.clone(), request), err, nil)
	case kind == 2:
		r.deleteKeys()
	case kind < 9:
		request := r.put()
		got, err := r.w.Put(r.in, request)
		want, wantErr := r.model.put(r.model.clone(), request)
		r.same(request, got, want, err, wantErr)
	default:
		request, in := r.txn(2, true), r.in
		in.Answer = !r.oneIn(4)
		got, err := r.w.Txn(in, request)
		want, wantErr := r.model.txn(request)
		if !in.Answer {
			want = nil
		}
		r.unfinished = append(r.unfinished, func() {
			if got == nil || r.fill(request, got) {
				r.same(request, got, want, err, wantErr)
			}
		})
	}
}

// fill completes a transaction's response, unless the batch went on to compact what it reads.
func (r *trial) fill(request *pb.TxnRequest, response *pb.TxnResponse) bool {
	for _, read := range UnreadIn(request, response) {
		if read.Request.Revision > NewestNamed(request) {
			r.t.Fatalf("%v names a revision past %d", read.Request, NewestNamed(request))
		}
		if read.Request.Revision < r.model.compacted {
			return false
		}
		r.must(read.Fill(r.w.View()))
	}
	return true
}

// deleteKeys deletes scattered keys, as the end of a lease does.
func (r *trial) deleteKeys() {
	var keys [][]byte
	for range r.IntN(10) {
		if live, ok := r.w.now.live.At(r.IntN(1 + r.w.now.Len())); ok {
			keys = append(keys, live.Key())
		}
	}
	slices.SortFunc(keys, bytes.Compare)
	keys = slices.CompactFunc(keys, bytes.Equal)
	r.w.DeleteKeys(r.in.Batch, keys)
	same := &pb.TxnRequest{}
	for _, key := range keys {
		same.Success = append(same.Success, deleteOp(&pb.DeleteRangeRequest{Key: key}))
	}
	_, err := r.model.txn(same)
	r.must(err)
}

func (r *trial) publish() {
	events := slices.Collect(Each(r.commit()))
	for _, finish := range r.unfinished {
		finish()
	}
	r.unfinished = nil
	r.checkEvents(r.w.View(), events, r.model.changes[r.reported:])
	r.reported = len(r.model.changes)
	r.views, r.models = append(r.views, r.w.View()), append(r.models, r.model.clone())

	var cached int64
	for record := range r.w.now.live.From(nil) {
		cached += record.cachedBytes()
	}
	if v := r.w.View(); v.CachedBytes() != cached || cached > r.cacheBytes {
		r.t.Fatalf("%d bytes are cached, counted as %d, with a budget of %d", cached, v.CachedBytes(), r.cacheBytes)
	}
}

// check questions a view. An old one may give up, but only on history that has
// been compacted since, and may never answer wrongly.
func (r *trial) check(v *View, m *model, old bool) {
	excused := func(err error) bool {
		return old && max(r.model.compacted, 0) > m.compacted && (errors.Is(err, ErrStale) || errors.Is(err, rpctypes.ErrGRPCCompacted))
	}
	if v.Revision() != m.revision || v.Compacted() != m.compacted || v.LogicalBytes() != m.logicalBytes() {
		r.t.Fatalf("totals are %+v, want revision %d, compacted %d, %d bytes", v.totals, m.revision, m.compacted, m.logicalBytes())
	}
	g := requests{r.Rand, m}
	for range 4 {
		request := g.read()
		if got, err := r.readInPages(v, request); !excused(err) {
			r.same(request, got, m.read(request), err, m.readable(request.Revision))
		}
	}
	request := g.txn(1, false)
	if got, err := v.Txn(request); !excused(err) {
		want, wantErr := m.txn(request)
		r.same(request, got, want, err, wantErr)
	}
	revision := min(max(g.revision(), m.compacted, 1), m.revision)
	if got, err := v.HashKV(revision); !excused(err) && (err != nil || got.Sum != m.hash(revision)) {
		r.t.Fatalf("HashKV(%d) = %v, %v; want %d", revision, got, err, m.hash(revision))
	}
	if err := r.checkHistory(v, m, revision); err != nil && !excused(err) {
		r.t.Fatalf("events from %d: %v", revision, err)
	}
}

func (r *trial) readInPages(v *View, request *pb.RangeRequest) (*pb.RangeResponse, error) {
	s, err := v.Select(request)
	if err != nil {
		return nil, err
	}
	response, size := &pb.RangeResponse{Header: header(v.Revision()), Count: s.Count, More: s.More}, s.Bytes()
	for s.Len() > 0 {
		if r.oneIn(2) {
			s.Suspend()
			s.Resume([]*View{v, r.w.View()}[r.IntN(2)])
		}
		if r.oneIn(4) {
			err := s.Each(func(encoded []byte, _ bool) bool {
				response.Kvs, size = append(response.Kvs, r.decode(encoded)), size-int64(len(encoded))
				return true
			})
			if err != nil {
				return nil, err
			}
			break
		}
		page, err := s.Next(r.IntN(300))
		if err != nil {
			return nil, err
		}
		for _, encoded := range page {
			response.Kvs, size = append(response.Kvs, r.decode(encoded)), size-int64(len(encoded))
		}
	}
	if size != 0 {
		r.t.Fatalf("Bytes was out by %d for %v", size, request)
	}
	return response, nil
}

func (r *trial) checkHistory(v *View, m *model, from int64) error {
	keys := newSpan(r.span()).asRange()
	want := slices.DeleteFunc(slices.Clone(m.changes), func(c change) bool { return c.revision < from || !keys.has(c.kv.Key) })
	got, err := events(v, keys, from, 1+r.IntN(20))
	if err == nil {
		r.checkEvents(v, got, want)
	}
	return err
}

func (r *trial) checkEvents(v *View, events []Event, want []change) {
	if len(events) != len(want) {
		r.t.Fatalf("got %d events, want %d", len(events), len(want))
	}
	for i, c := range want {
		e, kv := &events[i], c.kv
		if c.deleted {
			kv = &mvccpb.KeyValue{Key: kv.Key, ModRevision: c.revision}
		}
		if e.Revision != c.revision || e.Deleted != c.deleted || !bytes.Equal(e.Key, kv.Key) || !bytes.Equal(e.KV, marshal(kv)) {
			r.t.Fatalf("got event %+v, want %+v", e, c)
		}
		loaded := []Event{*e}
		_, err := v.LoadPrevious(loaded)
		previous := loaded[0].Prev
		if errors.Is(err, rpctypes.ErrGRPCCompacted) && c.previous != nil && c.revision <= r.model.compacted {
			continue
		}
		if err != nil || !bytes.Equal(previous, marshal(c.previous)) || e.PrevBytes() != len(previous) || e.PrevLease != c.previous.GetLease() {
			r.t.Fatalf("event %+v had %q, %v before it; want %v", e, previous, err, c.previous)
		}
	}
}

// exportAndImport carries on with a store made from a backup of this one.
func (r *trial) exportAndImport() {
	history, err := ReadHistory(r.store)
	r.must(err)
	restored := newFixture(r.t, r.cacheBytes)
	importer, err := NewImporter(restored.store)
	r.must(err)
	var rows []Row
	r.must(history.Rows(func(row Row) error {
		row.KV = bytes.Clone(row.KV)
		rows = append(rows, row)
		return importer.Add(restored.in.Batch, row)
	}))
	if !reflect.DeepEqual(rows, r.model.rows()) {
		r.t.Fatalf("exported %v, want %v", rows, r.model.rows())
	}
	r.must(restored.in.Batch.Commit())
	b := restored.store.NewBatch()
	r.must(errors.Join(importer.Finish(b, history.Revision, history.Compacted), b.Commit()))
	restored.bulkKeys = r.bulkKeys
	r.fixture = restored
	if r.model.compacted == 0 {
		r.model.compacted = -1
	}
	r.reopen()
}

func TestKeyRowsSortAsTheirKeysAndParseBack(t *testing.T) {
	keys := rapid.SliceOfN(rapid.SampledFrom([]byte{0, 1, 2, 0xff}), 1, 5)
	positions := rapid.Custom(func(t *rapid.T) Position {
		return Position{rapid.Int64Min(1).Draw(t, "revision"), rapid.Uint32().Draw(t, "sub")}
	})
	rapid.Check(t, func(t *rapid.T) {
		a, b, p, q := keys.Draw(t, "a"), keys.Draw(t, "b"), positions.Draw(t, "p"), positions.Draw(t, "q")
		want := bytes.Compare(a, b)
		if want == 0 {
			want = q.Compare(p)
		}
		row := appendKeyRowKey(nil, a, p)
		if got := bytes.Compare(row, appendKeyRowKey(nil, b, q)); got != want {
			t.Fatalf("rows compare as %d, want %d", got, want)
		}
		if key, at, ok := parseKeyRowKey(nil, row); !ok || !bytes.Equal(key, a) || at != p {
			t.Fatalf("%x parsed as %x, %v, %v", row, key, at, ok)
		}
	})
}

func FuzzParsersAgreeWithTheirEncoders(f *testing.F) {
	kv := keyValue{key: []byte("k\x00"), value: []byte("v"), create: 2, mod: 300, version: 1, lease: -1}
	f.Add(kv.appendTo(nil))
	f.Add(appendKeyRowKey(nil, kv.key, Position{2, 1}))
	f.Add((&eventRow{encoded: kv.appendTo(nil)}).appendTo(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		if key, at, ok := parseKeyRowKey(nil, data); ok && !bytes.Equal(appendKeyRowKey(nil, key, at), data) {
			t.Errorf("%x parsed as %x, %v", data, key, at)
		}
		if kv, ok := parseKeyValue(data); ok {
			if got := kv.appendTo(nil); !bytes.Equal(got, marshal(kv.proto())) || len(got) != kv.size() {
				t.Errorf("%+v encodes as %x", kv, got)
			}
		}
		var row eventRow
		if row.parse(appendEventKey(nil, Position{2, 0}), data) == nil && !bytes.Equal(row.event().Key, row.kv.key) {
			t.Errorf("%x gives an event for another key", data)
		}
	})
}
