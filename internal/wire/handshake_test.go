package wire

import (
	"bytes"
	"reflect"
	"testing"
)

func TestGreetingsAreUnderstoodAcrossReleases(t *testing.T) {
	first := []byte{1, 2, 3, 4, 5, 6, 1, 1, 'u'}
	want := Hello{Protocol: 1, ClusterID: 2, From: 3, To: 4, DiskID: 5, BootID: 6, PeerURLs: []string{"u"}, Format: 1}
	if got, err := UnmarshalHello(first); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("the first release's greeting reads as %+v, %v", got, err)
	}

	want.Format = 2
	want.Release = "0.2.0"
	want.HoldFormat = true
	data := want.Marshal()
	if !bytes.HasPrefix(data, first) {
		t.Errorf("the first release cannot read %v", data)
	}
	laterField := []byte{0xf8, 0x01, 1}
	if got, err := UnmarshalHello(append(data, laterField...)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("a later release's greeting reads as %+v, %v", got, err)
	}
}

func TestEachAskerGetsAReportThatItCanRead(t *testing.T) {
	want := Report{Cluster: []byte("c"), Applied: 2, Hash: 3, HashRevision: 4, Compacted: 5}
	firstQuestion := []byte{8}
	firstReport := []byte{1, 'c', 2, 3, 4, 5}
	for _, asked := range [][]byte{firstQuestion, Question{HashRevision: 4}.Marshal()} {
		q, err := UnmarshalQuestion(asked)
		if err != nil || q.HashRevision != 4 || !bytes.HasPrefix(asked, firstQuestion) {
			t.Fatalf("%v reads as %+v, %v", asked, q, err)
		}
		answer := q.Answer(want)
		if bytes.Equal(answer, firstReport) != bytes.Equal(asked, firstQuestion) {
			t.Errorf("%v is answered by %v", asked, answer)
		}
		if got, err := UnmarshalReport(answer); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%v reads as %+v, %v", answer, got, err)
		}
	}
}
