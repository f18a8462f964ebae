package wire

import "encoding/binary"

// Protocol is the version of the messages between members.
const Protocol = 1

// Hello is the first frame of a stream between members, in both directions.
type Hello struct {
	Protocol            uint64
	ClusterID, From, To uint64
	// DiskID tells a member from its namesake with a wiped disk, and BootID
	// one run of its process from the next.
	DiskID, BootID uint64
	// PeerURLs lets a member that lags answer one it has not yet heard of.
	PeerURLs []string
}

// Marshal encodes the greeting.
func (h Hello) Marshal() []byte {
	b := appendNumbers(nil, h.Protocol, h.ClusterID, h.From, h.To, h.DiskID, h.BootID, uint64(len(h.PeerURLs)))
	for _, u := range h.PeerURLs {
		b = appendBytes(b, u)
	}
	return b
}

// UnmarshalHello decodes a greeting. It ignores what follows the fields that it
// knows, so that a later protocol can add some and still be identified.
func UnmarshalHello(data []byte) (Hello, error) {
	d := decoder{rest: data}
	h := Hello{Protocol: d.uint(), ClusterID: d.uint(), From: d.uint(), To: d.uint(), DiskID: d.uint(), BootID: d.uint()}
	for range d.count(1) {
		h.PeerURLs = append(h.PeerURLs, string(d.bytes()))
	}
	d.rest = nil
	return h, d.finish()
}

// Report is a member's account of itself.
type Report struct {
	// Cluster is the membership, encoded by package member.
	Cluster []byte
	Applied uint64
	// Hash covers the revisions from Compacted to HashRevision. HashRevision
	// is zero if none was asked for, or the member does not hold that revision.
	Hash                    uint32
	HashRevision, Compacted int64
}

// Marshal encodes the report.
func (r Report) Marshal() []byte {
	return appendNumbers(appendBytes(nil, r.Cluster), r.Applied, uint64(r.Hash), uint64(r.HashRevision), uint64(r.Compacted))
}

// UnmarshalReport decodes a report.
func UnmarshalReport(data []byte) (Report, error) {
	d := decoder{rest: data}
	r := Report{Cluster: d.bytes(), Applied: d.uint(), Hash: uint32(d.uint()), HashRevision: int64(d.uint()), Compacted: int64(d.uint())}
	return r, d.finish()
}

func appendNumbers(b []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		b = binary.AppendUvarint(b, n)
	}
	return b
}
