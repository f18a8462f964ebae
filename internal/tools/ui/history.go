package ui

import (
	"context"
	"encoding/hex"
	"errors"
	"strings"
	"unicode"
	"unicode/utf8"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/tools/inspect"
)

const (
	pageVersions = 20
	// A value is shown up to one of these sizes.
	textBytes   = 256 << 10
	binaryBytes = 32 << 10
)

// keyHistory is a key's versions, newest first, back to its creation.
type keyHistory struct {
	Path     []keyRow  `json:"path"`
	Key      string    `json:"key"`
	Versions []version `json:"versions"`
	// Older is the revision at which the next page starts, or zero.
	Older int64 `json:"older,omitempty"`
	// Compacted is set if the versions before these are gone.
	Compacted bool `json:"compacted,omitempty"`
}

type version struct {
	Version    int64  `json:"version"`
	Created    int64  `json:"create_revision"`
	Modified   int64  `json:"mod_revision"`
	ValueBytes int    `json:"value_bytes"`
	Lease      string `json:"lease,omitempty"`
	// ReadAt is a revision at which it can be read, as its own may have been compacted.
	ReadAt int64 `json:"read_at"`
}

// history reads the key just before each of its changes. Unlike a watch from the
// past, that costs etcd the same however long the store's history is.
func (s *Server) history(ctx context.Context, q *query) (any, error) {
	key := q.key()
	at := q.revision()
	source, err := s.source(ctx, q)
	if err != nil {
		return nil, err
	}
	h := keyHistory{Path: pathTo(key), Key: inspect.BytesOf(key).Text, Versions: []version{}}
	for len(h.Versions) < pageVersions {
		found, err := read(ctx, source, &pb.RangeRequest{Key: key, Revision: at})
		h.Compacted = errors.Is(err, rpctypes.ErrCompacted)
		if err != nil && !h.Compacted {
			return nil, err
		}
		if len(found.GetKvs()) == 0 {
			return h, nil
		}
		kv := found.Kvs[0]
		if at == 0 {
			at = found.Header.GetRevision()
		}
		v := version{Version: kv.Version, Created: kv.CreateRevision, Modified: kv.ModRevision, ValueBytes: len(kv.Value), ReadAt: at}
		if kv.Lease != 0 {
			v.Lease = inspect.FormatID(kv.Lease)
		}
		h.Versions = append(h.Versions, v)
		if kv.Version == 1 {
			return h, nil
		}
		at = kv.ModRevision - 1
	}
	h.Older = at
	return h, nil
}

// shownValue is the first ShownBytes of a value, as itself or else as a hex dump.
type shownValue struct {
	Text       string `json:"text"`
	Binary     bool   `json:"binary"`
	Bytes      int    `json:"bytes"`
	ShownBytes int    `json:"shown_bytes"`
}

func (s *Server) value(ctx context.Context, q *query) (any, error) {
	request := &pb.RangeRequest{Key: q.key(), Revision: q.revision()}
	source, err := s.source(ctx, q)
	if err != nil {
		return nil, err
	}
	found, err := read(ctx, source, request)
	if err != nil {
		return nil, err
	}
	if len(found.Kvs) == 0 {
		return nil, errors.New("the key does not exist at that revision")
	}
	return show(found.Kvs[0].Value), nil
}

func show(value []byte) shownValue {
	text := string(value)
	// Characters that cannot be seen, or that reorder others, would hide what is there.
	unseen := func(r rune) bool { return !unicode.IsGraphic(r) && r != '\n' && r != '\r' && r != '\t' }
	if !utf8.ValidString(text) || strings.ContainsFunc(text, unseen) {
		shown := value[:min(len(value), binaryBytes)]
		return shownValue{Text: hex.Dump(shown), Binary: true, Bytes: len(value), ShownBytes: len(shown)}
	}
	// The cut may fall inside a character.
	text = strings.ToValidUTF8(text[:min(len(text), textBytes)], "")
	return shownValue{Text: text, Bytes: len(value), ShownBytes: len(text)}
}
