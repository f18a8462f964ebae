package audit

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
	"unicode"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// disk is a file that takes only as much as it has room for.
type disk struct {
	mu      sync.Mutex
	content bytes.Buffer
	room    int
}

func (d *disk) Write(p []byte) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	n, _ := d.content.Write(p[:min(len(p), d.room)])
	d.room -= n
	if n < len(p) {
		return n, syscall.ENOSPC
	}
	return n, nil
}

func (d *disk) Close() error { return nil }

func (d *disk) setRoom(bytes int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.room = bytes
}

type line struct {
	Event, Result, User, Key string
	KeyBase64                []byte `json:"key_base64"`
	KeyCut                   bool   `json:"key_cut"`
	Count, Revision          int64
}

func (d *disk) lines(t *testing.T) (all []line) {
	t.Helper()
	for text := range bytes.Lines(d.content.Bytes()) {
		var l line
		if err := json.Unmarshal(text, &l); err != nil {
			t.Fatalf("%v: %s", err, text)
		}
		all = append(all, l)
	}
	return all
}

func start(room int) (*Log, *disk) {
	d := &disk{room: room}
	return Start(d, Options{Logger: slog.New(slog.DiscardHandler)}), d
}

func TestFullDiskLosesOnlyWhatTheQueueCannotHoldAndSaysHowMuch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const events = 10_000
		log, d := start(1000) // The first line does not fit whole.
		key := bytes.Repeat([]byte("k"), maxTextBytes)
		for i := range int64(events) {
			log.Record(&Event{Kind: "delete", Key: key, Revision: i})
			time.Sleep(time.Millisecond)
		}
		d.setRoom(1 << 30)
		time.Sleep(time.Minute)
		log.Record(&Event{Kind: "delete", Revision: events})
		log.Close()

		var next, dropped int64
		for _, l := range d.lines(t) {
			switch {
			case l.Event == "dropped":
				dropped += l.Count
				next += l.Count
			case l.Revision == next:
				next++
			default:
				t.Fatalf("got event %d where %d is due", l.Revision, next)
			}
		}
		if next != events+1 || dropped == 0 || dropped > events/2 {
			t.Errorf("the log accounts for %d events, of which %d were dropped", next, dropped)
		}
	})
}

func TestTimesAreExactToTheMicrosecond(t *testing.T) {
	var c clock
	for _, want := range []string{"2030-01-02T03:04:05.000007Z", "2030-01-02T03:04:05.999999Z", "2030-01-02T03:04:06.000000Z"} {
		at, err := time.Parse(time.RFC3339, want)
		if got := string(c.appendTime(nil, at.In(time.FixedZone("", 3600)))); err != nil || got != want {
			t.Errorf("got %s, want %s: %v", got, want, err)
		}
	}
}

func TestClosingDoesNotWaitForAFullDisk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, _ := start(0)
		log.Record(&Event{Kind: "delete"})
		time.Sleep(time.Minute)
		began := time.Now()
		log.Close()
		if waited := time.Since(began); waited > 0 {
			t.Errorf("waited %v", waited)
		}
	})
}

func TestAnyTextStaysOnePrintableLine(t *testing.T) {
	const hostile = "a\"\\\n{\"event\":\"forged\"}\x1b[2J\x7f\u009b\u202e\U000e0001é😀"
	log, d := start(1 << 20)
	log.Record(&Event{Client: share.Identity{User: hostile}, Key: []byte(hostile)})
	log.Record(&Event{Key: []byte("a\xff\x00")})
	log.Record(&Event{Key: bytes.Repeat([]byte("k"), 1<<20)})
	log.Close()

	got := d.lines(t)
	if len(got) != 3 || got[0].User != hostile || got[0].Key != hostile || got[0].KeyBase64 != nil || got[0].KeyCut {
		t.Fatalf("got %+v", got)
	}
	if string(got[1].KeyBase64) != "a\xff\x00" {
		t.Errorf("a binary key gave %+v", got[1])
	}
	if len(got[2].Key) != maxTextBytes || !got[2].KeyCut {
		t.Errorf("a long key gave %d bytes, and cut is %v", len(got[2].Key), got[2].KeyCut)
	}
	if strings.ContainsFunc(d.content.String(), func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
		t.Errorf("the log has a control character: %q", d.content.String())
	}
}

func TestTransactionThatTimedOutListsTheDeletesOfBothBranchesAsUnknown(t *testing.T) {
	deletion := func(key string) []*pb.RequestOp {
		return []*pb.RequestOp{{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte(key)}}}}
	}
	body, err := proto.Marshal(&pb.TxnRequest{Success: deletion("a"), Failure: deletion("b")})
	if err != nil {
		t.Fatal(err)
	}
	log, d := start(1 << 20)
	txn := &wire.Command{Kind: wire.Txn, Body: body}
	log.End(Begin(t.Context(), txn), txn, &state.Result{}, rpctypes.ErrGRPCTimeout)
	log.Close()
	if got := d.lines(t); len(got) != 2 || got[0].Key != "a" || got[1].Key != "b" || got[0].Result != "unknown" {
		t.Errorf("got %+v", got)
	}
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
