package wire

import (
	"encoding/binary"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/wire/peerpb"
)

// Protocol is the version of the messages between members. Members refuse any
// other, so new behaviour is agreed by fields of the greeting instead.
const Protocol = 1

// LinksVersion is this release's Hello.Links. At 0, the first release's, a member
// expects no Echo but that of a ping, and needs every Forward in order.
const LinksVersion = 1

// Hello is the first frame of a stream between members, in both directions.
type Hello struct {
	Protocol            uint64
	ClusterID, From, To uint64
	// DiskID tells a member from its namesake with a wiped disk, and BootID
	// one run of its process from the next.
	DiskID, BootID uint64
	// PeerURLs lets a member that lags answer one that has joined or moved since.
	PeerURLs []string

	// Format is the newest replicated format that the member can apply.
	Format uint32
	// Release is the member's version of Tenure. The first release sends none.
	Release string
	// HoldFormat asks that the cluster's format not be raised.
	HoldFormat bool

	// Links is the version of the member's way of keeping links. See LinksVersion.
	Links uint32
	// SocketPath, in an answer, is the two ends of the connection as the member
	// that was called sees them.
	SocketPath string
}

// Marshal encodes the greeting twice: as the first release reads it, and then
// as protobuf, which that release ignores.
func (h Hello) Marshal() []byte {
	return appendProto(appendFirstHello(nil, h), &peerpb.Hello{
		Protocol: h.Protocol, ClusterId: h.ClusterID, From: h.From, To: h.To,
		DiskId: h.DiskID, BootId: h.BootID, PeerUrls: h.PeerURLs,
		Format: h.Format, Release: h.Release, HoldFormat: h.HoldFormat,
		Links: h.Links, SocketPath: h.SocketPath,
	})
}

// UnmarshalHello decodes the greeting of any release.
func UnmarshalHello(data []byte) (Hello, error) {
	d := decoder{rest: data}
	first := d.firstHello()
	if len(d.rest) == 0 {
		return first, d.finish()
	}
	var h peerpb.Hello
	if err := unmarshalProto(d.rest, &h); err != nil {
		return Hello{}, err
	}
	return Hello{
		Protocol: h.Protocol, ClusterID: h.ClusterId, From: h.From, To: h.To,
		DiskID: h.DiskId, BootID: h.BootId, PeerURLs: h.PeerUrls,
		Format: max(h.Format, Format1), Release: h.Release, HoldFormat: h.HoldFormat,
		Links: h.Links, SocketPath: h.SocketPath,
	}, nil
}

// Question asks a member for its Report.
type Question struct {
	// HashRevision asks for the hash of the keys at that revision, unless it is zero.
	HashRevision int64
	// fromFirstRelease is set if the asker cannot read protobuf.
	fromFirstRelease bool
}

// protobufMark precedes the protobuf in a question or a report. No report of
// the first release starts with it, since the membership is never empty.
const protobufMark = 0

// Marshal encodes the question. The first release reads only the leading number.
func (q Question) Marshal() []byte {
	b := binary.AppendVarint(nil, q.HashRevision)
	return appendProto(append(b, protobufMark), &peerpb.Question{HashRevision: q.HashRevision})
}

// UnmarshalQuestion decodes the question of any release.
func UnmarshalQuestion(data []byte) (Question, error) {
	revision, n := binary.Varint(data)
	if n <= 0 {
		return Question{}, ErrMalformed
	}
	if n == len(data) {
		return Question{HashRevision: revision, fromFirstRelease: true}, nil
	}
	var q peerpb.Question
	err := unmarshalProto(data[n+1:], &q)
	return Question{HashRevision: q.HashRevision}, err
}

// Report is a member's account of itself.
type Report struct {
	// Member is who reports. The first release leaves it out.
	Member uint64
	// Cluster is the membership, encoded by package member.
	Cluster []byte
	Applied uint64
	// Hash covers the revisions from Compacted to HashRevision. HashRevision
	// is zero if none was asked for, or the member does not hold that revision.
	Hash                    uint32
	HashRevision, Compacted int64
}

// MayBeFrom is false if the report is known to be another member's.
func (r Report) MayBeFrom(id uint64) bool { return r.Member == 0 || r.Member == id }

// Answer encodes a report in a form that the asker can read.
func (q Question) Answer(r Report) []byte {
	if q.fromFirstRelease {
		return appendFirstReport(nil, r)
	}
	return appendProto([]byte{protobufMark}, &peerpb.Report{
		Member: r.Member, Cluster: r.Cluster, Applied: r.Applied,
		Hash: r.Hash, HashRevision: r.HashRevision, Compacted: r.Compacted,
	})
}

// UnmarshalReport decodes the report of any release.
func UnmarshalReport(data []byte) (Report, error) {
	if len(data) == 0 || data[0] != protobufMark {
		d := decoder{rest: data}
		r := d.firstReport()
		return r, d.finish()
	}
	var r peerpb.Report
	err := unmarshalProto(data[1:], &r)
	return Report{
		Member: r.Member, Cluster: r.Cluster, Applied: r.Applied,
		Hash: r.Hash, HashRevision: r.HashRevision, Compacted: r.Compacted,
	}, err
}

// appendProto cannot fail, since peerpb has no required field and does not
// check its strings.
func appendProto(b []byte, m proto.Message) []byte {
	b, _ = proto.MarshalOptions{}.MarshalAppend(b, m)
	return b
}

func unmarshalProto(data []byte, m proto.Message) error {
	if err := proto.Unmarshal(data, m); err != nil {
		return fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	return nil
}
