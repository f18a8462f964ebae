package archive

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/archive/target"
	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/feed"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// script writes a backup with no cluster. Segment N puts a key at revision N+1, and has a mark at second N.
type script struct {
	*Reader
	t    *testing.T
	dir  string
	last segmentHeader
	sum  string
	rows []etcdfile.Change
}

func newScript(t *testing.T) *script {
	dir := t.TempDir()
	reader := &Reader{Target: must(target.Open(dir, nil)), Dir: t.TempDir(), Progress: func(string, int64, int64) {}}
	return &script{Reader: reader, t: t, dir: dir, last: segmentHeader{Span: 1, Timeline: 1, Revision: 1, Interval: time.Second}}
}

// write does not sync, which would take most of a test's time.
func (s *script) write(name string, header any, body []byte) (sum string) {
	data, sum, err := encodeRecord(header, body, nil)
	path := filepath.Join(s.dir, name)
	must(0, errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, data, 0o600)))
	return sum
}

func (s *script) segment(lease int64, granted ...etcdfile.Lease) {
	h := &s.last
	h.Number++
	h.Revision++
	h.Previous = s.sum
	h.Marked = start.Add(time.Duration(h.Number) * time.Second)
	revision := &feed.Revision{Number: h.Revision}
	revision.Add(false, must(proto.Marshal(&mvccpb.KeyValue{
		Key: fmt.Append(nil, h.Revision), CreateRevision: h.Revision, ModRevision: h.Revision, Version: 1, Lease: lease,
	})))
	s.rows = slices.AppendSeq(s.rows, revision.Changes())
	body := feed.AppendUpdate(nil, feed.Update{Revision: revision})
	body = feed.AppendUpdate(body, feed.Update{Mark: &feed.Mark{Revision: h.Revision, Time: h.Marked, Auth: h.Auth, Granted: granted}})
	s.sum = s.write(fileName(segmentsFolder, h.Number), h, body)
}

func (s *script) segments(n int) {
	for range n {
		s.segment(0)
	}
}

func (s *script) base() {
	file := must(os.Create(filepath.Join(s.t.TempDir(), "db")))
	w := etcdfile.NewWriter(file)
	for _, row := range s.rows {
		must(0, w.Add(row))
	}
	must(0, errors.Join(w.Finish(etcdfile.Contents{}), file.Close()))
	snapshot := must(os.ReadFile(file.Name()))
	sum := sha256.Sum256(snapshot)
	snapshot = append(snapshot, sum[:]...)
	h := s.last
	s.write(pairName(partsFolder, h.Number, 0), partHeader{Base: h.Number}, snapshot)
	s.write(fileName(basesFolder, h.Number), Base{
		Segment: h.Number, Point: Point{h.Revision, h.Marked}, Span: h.Span, Timeline: 1, Bytes: int64(len(snapshot)), Parts: 1,
	}, nil)
}

func (s *script) catalog() *Catalog { return must(List(s.t.Context(), s.Target)) }

func (s *script) rebuild(goal Goal) *Rebuilt {
	s.t.Helper()
	b, err := s.Rebuild(s.t.Context(), goal)
	if err != nil {
		s.t.Fatal(err)
	}
	b.Close()
	if b.Keys != int(b.Revision-1) {
		s.t.Errorf("%s has %d keys", b.Point, b.Keys)
	}
	return b
}

// faulty lets a test come between a caller and its target.
type faulty struct {
	target.Target
	create func(store func() error) error
	delete func() error
	// read is called before each read.
	read func(name string)
}

func (f faulty) Read(ctx context.Context, name string) ([]byte, error) {
	if f.read != nil {
		f.read(name)
	}
	return f.Target.Read(ctx, name)
}

func (f faulty) Create(ctx context.Context, name string, data []byte) error {
	store := func() error { return f.Target.Create(ctx, name, data) }
	if f.create == nil {
		return store()
	}
	return f.create(store)
}

func (f faulty) Delete(ctx context.Context, name string) error {
	if f.delete != nil {
		if err := f.delete(); err != nil {
			return err
		}
	}
	return f.Target.Delete(ctx, name)
}

func TestPackingChangesNoPointEvenDuringARestore(t *testing.T) {
	s := newScript(t)
	s.segments(1)
	s.base()
	s.segments(packSegments + 10)
	s.Progress = func(step string, _, _ int64) {
		if step == "fetching segments" {
			s.Progress = func(string, int64, int64) {}
			must(pack(t.Context(), s.Target, s.catalog().segments))
		}
	}
	if b := s.rebuild(Goal{}); b.Revision != s.last.Revision {
		t.Errorf("the newest point is %s", b.Point)
	}
	// A runner that was replaced long ago finds its number free.
	s.write(fileName(segmentsFolder, 50), segmentHeader{Number: 50, Span: 1}, nil)
	if b := s.rebuild(Goal{Time: start.Add(100500 * time.Millisecond)}); b.Revision != 101 {
		t.Errorf("the point at 100.5 s is %s", b.Point)
	}
	must(s.catalog().expire(t.Context(), s.Target, time.Time{}))
	if files := must(s.Target.List(t.Context(), segmentsFolder, "")); len(files) != 12 {
		t.Errorf("the files are %v", files)
	}
}

func TestRetentionThatIsInterruptedAnywhereKeepsEveryPromisedPoint(t *testing.T) {
	cutoff := start.Add(11 * time.Second)
	for allowed, finished := 0, false; !finished; allowed++ {
		s := newScript(t)
		s.segments(1)
		for range 5 { // at seconds 1, 4, 7, 10 and 13
			s.base()
			s.segments(3)
		}
		s.write(fileName(verifiedFolder, 1), nil, nil)
		s.write(fileName(verifiedFolder, 4), nil, nil)
		s.write(pairName(partsFolder, 12, 0), nil, nil) // left by a killed runner
		s.write(pairName(partsFolder, 15, 0), nil, nil) // being uploaded
		left := allowed
		_, err := s.catalog().expire(t.Context(), faulty{Target: s.Target, delete: func() error {
			left--
			if left < 0 {
				return syscall.EIO
			}
			return nil
		}}, cutoff)
		finished = err == nil
		s.rebuild(Goal{Time: cutoff})
		s.rebuild(Goal{Time: start.Add(6 * time.Second)})
		s.rebuild(Goal{})
		if problems := s.catalog().Problems; len(problems) > 0 {
			t.Fatalf("after %d deletions: %v", allowed, problems)
		}

		must(s.catalog().expire(t.Context(), s.Target, cutoff))
		c := s.catalog()
		// Once base 7 has gone, segments 8 and 9 count as the verified base's, and may stay.
		segmentsLeft := len(c.segments) == 11 || !finished && len(c.segments) == 13
		if len(c.bases) != 3 || len(c.parts) != 4 || !segmentsLeft || c.segments[0].first != 4 {
			t.Fatalf("after %d deletions and another round, there are %v, %v and %v", allowed, c.baseFiles, c.parts, c.segments)
		}
	}
}

func TestRetentionKeepsTheLastBaseAndFreesAFullTarget(t *testing.T) {
	s := newScript(t)
	for range 2 {
		s.segments(2)
		s.base()
	}
	full := faulty{Target: s.Target, create: func(func() error) error { return syscall.ENOSPC }}
	_, err := s.catalog().expire(t.Context(), full, start.Add(time.Hour))
	if c := s.catalog(); !errors.Is(err, syscall.ENOSPC) || len(c.bases) != 1 || len(c.segments) != 1 {
		t.Errorf("%v, with %v and %v left", err, c.baseFiles, c.segments)
	}
	s.rebuild(Goal{})
}

func TestEveryRestoredKeyHasItsLease(t *testing.T) {
	s := newScript(t)
	s.segments(1)
	s.base()
	s.segment(7)
	s.segment(8, etcdfile.Lease{ID: 7, TTL: 300}, etcdfile.Lease{ID: 9, TTL: 300})
	if b := s.rebuild(Goal{Revision: 3}); len(b.leases) != 1 || b.leases[7] != 300 || len(b.Warnings) > 0 {
		t.Errorf("before its mark, the leases are %v, with the warnings %q", b.leases, b.Warnings)
	}
	if b := s.rebuild(Goal{}); b.leases[8] != GuessedTTL || len(b.Warnings) != 1 {
		t.Errorf("with no mark, the leases are %v, with the warnings %q", b.leases, b.Warnings)
	}
}

func TestVerifyFindsAWrongHashAndAForeignSegment(t *testing.T) {
	for phrase, spoil := range map[string]func(*script){
		"and the source had 1": func(s *script) { s.last.Hash = &feed.Hash{Revision: 2, Sum: 1} },
		"does not follow":      func(s *script) { s.sum = "of another backup" },
		"revision 4 after 2":   func(s *script) { s.last.Revision++ },
	} {
		s := newScript(t)
		s.segments(1)
		s.base()
		spoil(s)
		s.segments(1)
		if v := must(s.Verify(t.Context())); len(v.Problems) != 1 || !strings.Contains(v.Problems[0], phrase) || len(s.catalog().verified) > 0 {
			t.Errorf("the verdict is %+v, without %q", v, phrase)
		}
	}
}

func TestEveryChangedByteIsDamageButALaterFormatIsNot(t *testing.T) {
	data, _, _ := encodeRecord(partHeader{Base: 1}, []byte("body"), nil)
	for i := range data {
		changed := slices.Clone(data)
		changed[i] ^= 3
		for _, bad := range [][]byte{changed, data[:i]} {
			if _, _, err := cutRecord("file", bad, new(partHeader)); !errors.Is(err, ErrDamaged) {
				t.Errorf("%q gave %v", bad, err)
			}
		}
	}
	later := bytes.Replace(data[:len(data)-sha256.Size], []byte(magic+" 1"), []byte(magic+" 2"), 1)
	sum := sha256.Sum256(later)
	if _, _, err := cutRecord("file", append(later, sum[:]...), new(partHeader)); !errors.Is(err, ErrNewerFormat) {
		t.Errorf("a later format gave %v", err)
	}
}

func TestAFullTargetOrALostAnswerDoesNotStopARunner(t *testing.T) {
	s := newScript(t)
	var log bytes.Buffer
	attempts := 0
	r := &runner{interval: time.Millisecond, log: slog.New(slog.NewTextHandler(&log, nil)), metrics: newMetrics(nil)}
	r.metrics.observe(segmentHeader{Revision: 42, Marked: start, Restorable: true})
	r.Target = faulty{Target: s.Target, create: func(store func() error) error {
		attempts++
		switch attempts {
		case 1:
			return syscall.ENOSPC
		case 2:
			must(0, store())
			return os.ErrDeadlineExceeded
		}
		return store()
	}}
	err := r.create(t.Context(), "segments/1", []byte("ours"))
	if err != nil || !strings.Contains(log.String(), "no space left") || !strings.Contains(log.String(), "revision 42") {
		t.Errorf("%v, with the log %s", err, &log)
	}
	if err := r.create(t.Context(), "segments/1", []byte("another's")); !errors.Is(err, errReplaced) {
		t.Errorf("a taken name gave %v", err)
	}
}

func TestATargetThatOverwritesIsRefused(t *testing.T) {
	careless := faulty{Target: newScript(t).Target, create: func(store func() error) error {
		if err := store(); !errors.Is(err, fs.ErrExist) {
			return err
		}
		return nil
	}}
	if err := target.Check(t.Context(), careless); err == nil || !strings.Contains(err.Error(), "If-None-Match") {
		t.Errorf("the check gave %v", err)
	}
}

func (s *script) runner() *runner {
	return &runner{RunOptions: RunOptions{Target: s.Target}, interval: time.Second, log: slog.New(slog.DiscardHandler), metrics: newMetrics(nil)}
}

func (s *script) spoil(name string) (mend func()) {
	path := filepath.Join(s.dir, name)
	good := must(os.ReadFile(path))
	must(0, os.WriteFile(path, bytes.Replace(good, []byte("{"), []byte("["), 1), 0o600))
	return func() { must(0, os.WriteFile(path, good, 0o600)) }
}

func TestAReplacedRunnerStopsEvenIfPackingHasFreedItsNumber(t *testing.T) {
	s := newScript(t)
	s.segments(5)
	replaced := newWriter(s.runner(), s.last, s.sum, nil)
	replaced.storedAt = time.Now().Add(-time.Hour)
	s.segments(packSegments)
	must(pack(t.Context(), s.Target, s.catalog().segments))
	if err := replaced.store(t.Context(), false); !errors.Is(err, errReplaced) {
		t.Errorf("its next segment gave %v", err)
	}
}

func TestNothingReliesOnABaseThatVerifyFoundBad(t *testing.T) {
	s := newScript(t)
	for range 2 {
		s.segments(2)
		s.base()
	}
	must(s.Verify(t.Context()))
	mend := s.spoil(pairName(partsFolder, 4, 0))
	must(s.Verify(t.Context()))
	if c := s.catalog(); c.currentBase() != nil || len(c.Suspect) != 1 || len(c.verified) != 1 {
		t.Errorf("the catalog is %+v", c)
	}
	must(0, s.Target.Delete(t.Context(), fileName(verifiedFolder, 2)))
	must(s.catalog().expire(t.Context(), s.Target, start.Add(time.Hour)))
	s.rebuild(Goal{})

	mend()
	must(s.Verify(t.Context()))
	if c := s.catalog(); c.currentBase() == nil || len(c.Suspect) > 0 {
		t.Errorf("once it is mended, the catalog is %+v", c)
	}
}

func TestDamageFoundWhilePackingCallsForANewBase(t *testing.T) {
	s := newScript(t)
	s.segments(1)
	s.base()
	s.segments(packSegments)
	s.spoil(fileName(segmentsFolder, 7))
	w := newWriter(s.runner(), s.last, s.sum, s.catalog().currentBase())
	must(0, w.upkeep(t.Context()))
	if c := s.catalog(); w.base.Load() != nil || len(c.Suspect) != 1 {
		t.Errorf("the base is %v, and the suspects are %v", w.base.Load(), c.Suspect)
	}
	s.rebuild(Goal{Revision: 7})
}

func TestRetentionDuringVerifyIsNotDamage(t *testing.T) {
	s := newScript(t)
	for range 2 {
		s.segments(2)
		s.base()
	}
	s.Progress = func(string, int64, int64) { must(s.catalog().expire(t.Context(), s.Target, start.Add(time.Hour))) }
	if v := must(s.Verify(t.Context())); len(v.Problems) > 0 || len(v.Bases) != 1 {
		t.Errorf("the verdict is %+v", v)
	}
}

func TestARunnerThatStartsOnAFullTargetFreesItOrNamesTheNewestPoint(t *testing.T) {
	s := newScript(t)
	for range 2 {
		s.segments(2)
		s.base()
	}
	r := s.runner()
	r.Target = faulty{Target: s.Target, create: func(store func() error) error {
		if len(s.catalog().bases) > 1 {
			return syscall.ENOSPC
		}
		return store()
	}}
	if err := r.checkTarget(t.Context()); !errors.Is(err, syscall.ENOSPC) || !strings.Contains(err.Error(), "revision 5") {
		t.Errorf("with no retention, the check gave %v", err)
	}
	r.Retention = time.Second
	must(0, r.checkTarget(t.Context()))
	if problems := s.catalog().Problems; len(problems) > 0 {
		t.Errorf("the problems are %v", problems)
	}
}

func TestARestoreWarnsIfAuthHadChangedSinceItsBase(t *testing.T) {
	s := newScript(t)
	s.segments(1)
	s.base()
	s.segments(1)
	s.last.Auth = feed.Auth{Known: true, Revision: 2}
	s.segments(1)
	before := s.rebuild(Goal{Revision: 3}).Warnings
	after := s.rebuild(Goal{}).Warnings
	if len(before) > 0 || len(after) != 1 || !strings.Contains(after[0], "users and roles") {
		t.Errorf("the warnings are %q and then %q", before, after)
	}
}

func TestAListSucceedsWhileRetentionKeepsDeleting(t *testing.T) {
	s := newScript(t)
	for range 2 * listAttempts {
		s.segments(1)
		s.base()
	}
	cutoff := start
	busy := faulty{Target: s.Target, read: func(string) {
		cutoff = cutoff.Add(2 * time.Second)
		must(s.catalog().expire(t.Context(), s.Target, cutoff))
	}}
	if c, err := List(t.Context(), busy); err != nil || len(c.Spans) != 1 || len(c.Problems) > 0 {
		t.Errorf("the list gave %+v, %v", c, err)
	}
}
