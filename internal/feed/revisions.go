package feed

import (
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"
)

// spoolRevisions watches every key.
//
// The watch starts at the last revision that was spooled, not after it. etcd
// accepts a watch from exactly its compaction point and silently leaves out
// rows of that revision, so only a revision that we already have may be there.
// Seeing it again also shows whether this is still the same history.
func (f *Feed) spoolRevisions(ctx context.Context, m *member) error {
	stream, err := m.watch(ctx, &pb.WatchCreateRequest{Key: firstKey, RangeEnd: firstKey, StartRevision: f.spooled.Load(), Fragment: true})
	if err != nil {
		return err
	}
	var joiner joiner
	for first := true; ; {
		response, err := stream.Recv()
		switch {
		case err != nil:
			return err
		case response.CompactRevision > 0:
			return fmt.Errorf("%w: it is compacted at %d, and the copy is at %d", ErrCompacted, response.CompactRevision, f.spooled.Load())
		case response.Canceled:
			return fmt.Errorf("the watch was cancelled: %s", response.CancelReason)
		}
		whole, err := joiner.add(response)
		if err == nil && first && len(whole) > 0 {
			first = false
			whole, err = f.dropOverlap(ctx, m, whole)
		}
		if err == nil && len(whole) > 0 {
			err = f.spoolConsecutive(ctx, whole)
		}
		if err != nil {
			return err
		}
	}
}

// dropOverlap checks a watch's first revisions against the last one spooled, and returns the new ones.
func (f *Feed) dropOverlap(ctx context.Context, m *member, revisions []*Revision) ([]*Revision, error) {
	last := f.spooled.Load()
	var digest uint64
	if revisions[0].Number == last {
		digest = revisions[0].Digest()
		revisions = revisions[1:]
	}
	if f.digest == 0 || f.digest == digest {
		f.digest = digest
		return revisions, nil
	}
	thinned, err := m.compactedPast(ctx, last-1)
	if err == nil && !thinned {
		err = fmt.Errorf("%w: its revision %d holds other changes than it did", ErrDiverged, last)
	}
	return revisions, err
}

func (f *Feed) spoolConsecutive(ctx context.Context, revisions []*Revision) error {
	last := f.spooled.Load()
	var encoded []byte
	for _, r := range revisions {
		if r.Number != last+1 {
			return fmt.Errorf("%w: it sent revision %d after %d", ErrDiverged, r.Number, last)
		}
		last = r.Number
		encoded = AppendUpdate(encoded, Update{Revision: r})
	}
	if err := f.spool.write(ctx, encoded); err != nil {
		return err
	}
	f.digest = revisions[len(revisions)-1].Digest()
	f.spooled.Store(last)
	f.advanced.Raise()
	return nil
}

// joiner makes whole revisions of a watch's responses.
type joiner struct {
	// open is the revision in which the last fragment ended.
	open    *Revision
	scratch []byte
}

// add returns the revisions that a response completes.
func (j *joiner) add(response *pb.WatchResponse) (whole []*Revision, err error) {
	for _, event := range response.Events {
		kv := event.GetKv()
		if j.open != nil && j.open.Number != kv.GetModRevision() {
			whole = append(whole, j.open)
			j.open = nil
		}
		if j.open == nil {
			j.open = &Revision{Number: kv.GetModRevision()}
		}
		deleted := event.Type == mvccpb.Event_DELETE
		if deleted {
			kv = &mvccpb.KeyValue{Key: kv.GetKey()}
		}
		j.scratch, err = proto.MarshalOptions{}.MarshalAppend(j.scratch[:0], kv)
		if err != nil {
			return nil, err
		}
		j.open.Add(deleted, j.scratch)
	}
	if len(response.Events) > 0 && !response.Fragment {
		whole = append(whole, j.open)
		j.open = nil
	}
	return whole, nil
}
