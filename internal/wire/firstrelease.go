package wire

import "encoding/binary"

// The first release, which knows only format 1, encodes greetings and reports
// as plain lists of fields. These layouts can never change.

func appendFirstHello(b []byte, h Hello) []byte {
	b = appendNumbers(b, h.Protocol, h.ClusterID, h.From, h.To, h.DiskID, h.BootID, uint64(len(h.PeerURLs)))
	for _, u := range h.PeerURLs {
		b = appendBytes(b, u)
	}
	return b
}

func (d *decoder) firstHello() Hello {
	h := Hello{Protocol: d.uint(), ClusterID: d.uint(), From: d.uint(), To: d.uint(), DiskID: d.uint(), BootID: d.uint(), Format: 1}
	for range d.count(1) {
		h.PeerURLs = append(h.PeerURLs, string(d.bytes()))
	}
	return h
}

func appendFirstReport(b []byte, r Report) []byte {
	return appendNumbers(appendBytes(b, r.Cluster), r.Applied, uint64(r.Hash), uint64(r.HashRevision), uint64(r.Compacted))
}

func (d *decoder) firstReport() Report {
	return Report{Cluster: d.bytes(), Applied: d.uint(), Hash: uint32(d.uint()), HashRevision: int64(d.uint()), Compacted: int64(d.uint())}
}

func appendNumbers(b []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		b = binary.AppendUvarint(b, n)
	}
	return b
}
