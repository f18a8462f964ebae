package api

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// chunkBytes is how much of a range is streamed at a time.
const chunkBytes = 1 << 20

// Fields of RangeResponse.
const (
	rangeKVs   = 2
	rangeMore  = 3
	rangeCount = 4
)

// readWithin runs a read on a view, and again on a newer one as often as it
// must. The read calls c.tryReserve before it builds anything large. While it
// waits for room it holds nothing, not even its view.
func (a *API) readWithin(c *call, serializable bool, read func(*state.View) error) error {
	view, err := a.View(&c.ctx, serializable)
	for err == nil {
		err = read(view)
		switch {
		case err == nil:
			return nil
		case errors.Is(err, errMustWait):
			err = c.awaitRoom(c.wanted + c.wanted/8) // The range may grow during the wait.
			if err == nil {
				view, err = a.View(&c.ctx, true)
			}
		case errors.Is(err, mvcc.ErrStale):
			view, err = a.ViewAfter(&c.ctx, view)
		}
	}
	return err
}

// answerRead is readWithin for a unary call. build makes the response but for
// its header.
func (a *API) answerRead(ctx context.Context, serializable bool, build func(*state.View, *call) (*reply.Message, error)) (*reply.Message, error) {
	c := callOf(ctx)
	var m *reply.Message
	err := a.readWithin(c, serializable, func(view *state.View) (err error) {
		m, err = build(view, c)
		if err == nil {
			m.Header(a.node.Status(), view.KV.Revision())
		}
		return err
	})
	return m, err
}

func (s kvService) read(ctx context.Context, r *pb.RangeRequest, _ []byte) (*reply.Message, error) {
	if err := validateRange(r); err != nil {
		return nil, err
	}
	return s.answerOrPass(ctx, r, r.Serializable, func(view *state.View, c *call) (*reply.Message, error) {
		if err := view.Auth.CheckRange(c.caller, r.Key, r.RangeEnd); err != nil {
			return nil, err
		}
		if err := c.tryReserve(sortingBytes(view.KV, r)); err != nil {
			return nil, err
		}
		selection, err := view.KV.Select(r)
		if err != nil {
			return nil, err
		}
		size := selection.Bytes() + 4*int64(selection.Len())
		if err := c.tryReserve(size); err != nil {
			return nil, err
		}
		m := reply.NewMessage(int(size))
		err = selection.Each(func(kv []byte, borrowed bool) bool {
			m.Open(rangeKVs, len(kv))
			if borrowed {
				m.Copy(kv)
			} else {
				m.Raw(kv)
			}
			return ctx.Err() == nil
		})
		if err != nil {
			return nil, err
		}
		m.Flag(rangeMore, selection.More)
		m.Varint(rangeCount, selection.Count)
		return m, ctx.Err()
	})
}
