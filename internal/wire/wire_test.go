package wire

import (
	"bytes"
	"errors"
	"math"
	"reflect"
	"slices"
	"testing"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"
)

var anyCommands = rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Command {
	c := rapid.Make[Command]().Draw(t, "command")
	c.Body = append([]byte{}, c.Body...)
	c.Kind = Kind(rapid.IntRange(int(Put), int(MemberRemove)).Draw(t, "kind"))
	client := Client{Agent: c.Client}.Encode()
	c.Client = ""
	if c.TTL.Micros <= 0 || c.Format() == UnknownFormat {
		c.TTL = TTL{}
	}
	if c.NamesClient() && rapid.Bool().Draw(t, "named") {
		c.Client = client
	}
	return c
}), 1, 5)

func TestEntrySurvivesEncodingAndNoPrefixOfItDecodes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		count := rapid.Int64Range(0, math.MaxInt64)
		want := Entry{count.Draw(t, "elapsed"), int(count.Draw(t, "budget")), count.Draw(t, "quota"), anyCommands.Draw(t, "commands"), count.Draw(t, "time")}
		data := want.Marshal()
		var got Entry
		if err := got.Unmarshal(data); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("got %+v, %v", got, err)
		}
		if got.Unmarshal(data[:rapid.IntRange(1, len(data)-1).Draw(t, "cut")]) == nil {
			t.Fatal("an entry that was cut short decoded")
		}
	})
}

// Stored logs hold these bytes, so they may never change.
func TestEntryLayoutIsStable(t *testing.T) {
	entry := Entry{300, 2, 3, []Command{{Origin: 4, Member: 5, Seq: 6, Kind: Txn, Caller: Caller{User: "u", Stamp: 7}, Body: []byte("b")}}, 0}
	want := []byte{1, 0xac, 2, 2, 3, 1, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 5, 6, 3, 2, 1, 'u', 7, 1, 'b'}
	if got := entry.Marshal(); !bytes.Equal(got, want) {
		t.Errorf("got %v", got)
	}
	entry.Commands = []Command{Raise(Format2), {Kind: Put, TTL: TTL{Micros: 8, Lease: 9}, Body: []byte("b")}}
	nobody := make([]byte, 8+8+1)
	want = slices.Concat([]byte{2, 0xac, 2, 2, 3, 2}, nobody, []byte{15, 1, 1, 2},
		nobody, []byte{0x81, 0, 17, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 9, 'b'})
	if got := entry.Marshal(); !bytes.Equal(got, want) {
		t.Errorf("in format 2, got %v", got)
	}
	entry = Entry{UnixMillis: 7, Commands: []Command{{Kind: LeaseRevoke, Client: "c", Body: []byte("b")}}}
	want = slices.Concat([]byte{0x82, 7, 0, 0, 0, 1}, nobody, []byte{0x46, 0, 4, 0, 1, 'c', 'b'})
	if got := entry.Marshal(); !bytes.Equal(got, want) {
		t.Errorf("with a time and a client, got %v", got)
	}
}

func TestEntryOfANewerFormatOrWithAnUnknownFlagDoesNotDecode(t *testing.T) {
	flagged := (&Entry{Commands: []Command{{Kind: Put}}}).Marshal()
	flagged[len(flagged)-2] = knownFlags + 1
	for _, data := range [][]byte{flagged, (&Entry{Commands: []Command{Raise(NewestFormat + 1)}}).Marshal()} {
		if err := new(Entry).Unmarshal(data); !errors.Is(err, ErrMalformed) {
			t.Errorf("%v: got %v", data, err)
		}
	}
}

func TestFrameYieldsItsMessagesInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		number := rapid.Uint64()
		messages := []Message{
			{Raft: &raftpb.Message{Term: new(number.Draw(t, "term")), Entries: []*raftpb.Entry{{Data: []byte("d")}}}},
			{Forward: &Forward{number.Draw(t, "term"), number.Draw(t, "origin"), number.Draw(t, "number"), anyCommands.Draw(t, "commands")}},
			{Ping: number.Draw(t, "ping")},
		}
		var frame []byte
		for _, m := range messages {
			frame, _ = AppendMessage(frame, m)
		}
		for _, want := range messages {
			got, rest, err := NextMessage(frame)
			if frame = rest; err != nil || !proto.Equal(got.Raft, want.Raft) || !reflect.DeepEqual(got.Forward, want.Forward) || got.Ping != want.Ping {
				t.Fatalf("got %+v, %v; want %+v", got, err, want)
			}
		}
	})
}

// decodeEveryWay wants whatever decodes to encode to something that means the same.
func decodeEveryWay(t interface{ Fatalf(string, ...any) }, data []byte) {
	var entry, again Entry
	if entry.Unmarshal(data) == nil && entry.Format() <= NewestFormat && (again.Unmarshal(entry.Marshal()) != nil || !reflect.DeepEqual(entry, again)) {
		t.Fatalf("entry %+v came back as %+v", entry, again)
	}
	if _, rest, err := NextMessage(data); err == nil && len(rest) >= len(data) {
		t.Fatalf("a message took no bytes")
	}
	if hello, err := UnmarshalHello(data); err == nil {
		if again, err := UnmarshalHello(hello.Marshal()); err != nil || !reflect.DeepEqual(hello, again) {
			t.Fatalf("hello %+v came back as %+v", hello, again)
		}
	}
	if echo, err := UnmarshalEcho(data); err == nil {
		if again, err := UnmarshalEcho(echo.Marshal()); err != nil || echo != again {
			t.Fatalf("echo %+v came back as %+v", echo, again)
		}
	}
	if report, err := UnmarshalReport(data); err == nil {
		if again, err := UnmarshalReport(Question{}.Answer(report)); err != nil || !reflect.DeepEqual(report, again) {
			t.Fatalf("report %+v came back as %+v", report, again)
		}
	}
	_ = EachRow(data, func(key, value []byte) error {
		if len(key)+len(value) >= len(data) {
			t.Fatalf("a row is larger than its chunk")
		}
		return nil
	})
}

func samples() [][]byte {
	forward, _ := AppendMessage(nil, Message{Forward: &Forward{Commands: []Command{Renewal([]int64{1})}}})
	raft, _ := AppendMessage(nil, Message{Raft: &raftpb.Message{Entries: []*raftpb.Entry{{Data: []byte("d")}}}})
	return [][]byte{
		Echo{Ping: 1, CallBack: 2}.Marshal(),
		Hello{Format: 2, PeerURLs: []string{"u"}}.Marshal(), Question{}.Answer(Report{Cluster: []byte("c")}), AppendRow(nil, []byte("k"), []byte("v")),
		(&Entry{Commands: []Command{{Kind: Put, Caller: Caller{User: "u"}, TTL: TTL{Micros: 1}, Body: []byte("b")}}}).Marshal(), forward, raft,
	}
}

func TestDamagedInputNeverPanics(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		for _, data := range samples() {
			for range rapid.IntRange(0, 3).Draw(t, "damage") {
				data[rapid.IntRange(0, len(data)-1).Draw(t, "at")] = rapid.Byte().Draw(t, "byte")
			}
			decodeEveryWay(t, data)
		}
	})
}

func FuzzDecoders(f *testing.F) {
	for _, data := range samples() {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) { decodeEveryWay(t, data) })
}
