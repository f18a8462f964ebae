package etcdfile

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/authpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"
)

func check(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func encode(m proto.Message) []byte {
	data, err := proto.Marshal(m)
	if err != nil {
		panic(err)
	}
	return data
}

// buffer is a file in memory.
type buffer []byte

func (b *buffer) WriteAt(p []byte, offset int64) (int, error) {
	*b = append(*b, make([]byte, max(0, int(offset)+len(p)-len(*b)))...)
	return copy((*b)[offset:], p), nil
}

func put(revision int64, key string, valueBytes int) Change {
	return Change{Revision: revision, KeyValue: encode(&mvccpb.KeyValue{
		Key: []byte(key), Value: bytes.Repeat([]byte{'v'}, valueBytes), CreateRevision: revision, ModRevision: revision, Version: 1,
	})}
}

func build(t rapid.TB, history []Change, c Contents) []byte {
	var file buffer
	w := NewWriter(&file)
	for _, change := range history {
		check(t, w.Add(change))
	}
	check(t, w.Finish(c))
	if w.Size() != int64(len(file)) {
		t.Fatalf("Size() = %d for a file of %d", w.Size(), len(file))
	}
	return file
}

func sealed(db []byte) []byte {
	sum := sha256.Sum256(db)
	return slices.Concat(db, sum[:])
}

func readAll(file []byte) (db *DB, history []Change, revision int64, err error) {
	if db, err = Open(bytes.NewReader(file), int64(len(file))); err != nil {
		return nil, nil, 0, err
	}
	revision, err = db.History(func(c Change) error {
		c.KeyValue = bytes.Clone(c.KeyValue)
		history = append(history, c)
		return nil
	})
	return db, history, revision, err
}

var sampleContents = Contents{
	Index: 9, Term: 2, Compacted: 3,
	Leases:      []Lease{{ID: 5, TTL: 60}, {ID: -1, TTL: 9_000_000_000}},
	AuthEnabled: true, AuthRevision: 4,
	Users: []*authpb.User{{Name: []byte("root"), Password: []byte("hash"), Roles: []string{"r"}}},
	Roles: []*authpb.Role{{Name: []byte("r"), KeyPermission: []*authpb.Permission{{Key: []byte("a")}}}},
}

func sample(t rapid.TB) []byte {
	deleted := Change{Revision: 4, Sub: 1, Delete: true, KeyValue: encode(&mvccpb.KeyValue{Key: []byte("a")})}
	return build(t, []Change{put(2, "a", 3), put(3, "b", leafBytes), put(4, "c", 0), deleted}, sampleContents)
}

func TestWhatIsWrittenIsReadBack(t *testing.T) {
	db, history, revision, err := readAll(sealed(sample(t)))
	check(t, errors.Join(err, db.Verify()))
	if got, want := fmt.Sprint(db.Contents), fmt.Sprint(sampleContents); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if len(history) != 4 || revision != 4 || !history[3].Delete || history[3].Sub != 1 {
		t.Errorf("revision %d, %d changes", revision, len(history))
	}
	status, err := db.Status()
	check(t, err)
	if status.TotalKey != 2 || status.Revision != 4 || status.Version != StorageVersion {
		t.Errorf("status = %+v", status)
	}
}

// editWithBolt lets the bbolt library check a file, change it and check it again.
func editWithBolt(t rapid.TB, dir string, file []byte, edit func(*bbolt.Tx) error) []byte {
	path := filepath.Join(dir, "db")
	check(t, os.WriteFile(path, file, 0o600))
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true, NoGrowSync: true})
	check(t, err)
	verify := func(tx *bbolt.Tx) (err error) {
		for fault := range tx.Check() {
			err = errors.Join(err, fault)
		}
		return err
	}
	check(t, errors.Join(db.View(verify), db.Update(edit), db.View(verify), db.Close()))
	file, err = os.ReadFile(path)
	check(t, err)
	return file
}

// deleteWithBolt has bbolt delete some rows of a file that we wrote, as etcd's
// first compaction would, and checks that we then read exactly the rest.
func deleteWithBolt(t rapid.TB, dir string, history []Change, doomed func(i int) bool) {
	var kept []Change
	file := editWithBolt(t, dir, build(t, history, Contents{}), func(tx *bbolt.Tx) (err error) {
		keys := tx.Bucket([]byte(keyBucket))
		for i, c := range history {
			if !bytes.Equal(keys.Get(c.appendName(nil)), c.KeyValue) {
				return fmt.Errorf("bbolt does not find revision %d", c.Revision)
			}
			if doomed(i) {
				err = errors.Join(err, keys.Delete(c.appendName(nil)))
			} else {
				kept = append(kept, c)
			}
		}
		return err
	})
	_, got, _, err := readAll(file)
	check(t, err)
	if !reflect.DeepEqual(got, kept) {
		t.Fatalf("read %d changes, which are not the %d that were kept", len(got), len(kept))
	}
}

func TestBboltAgreesWithTheWriterAndTheReader(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		var history []Change
		sizes := rapid.SampledFrom([]int{0, 1, 100, 1000, writtenPageBytes - 60, leafBytes - 70, leafBytes})
		for i, size := range rapid.SliceOfN(sizes, 0, 60).Draw(t, "sizes") {
			history = append(history, put(int64(i+2), "k", size+rapid.IntRange(0, 20).Draw(t, "extra")))
		}
		deleteWithBolt(t, dir, history, func(int) bool { return rapid.Bool().Draw(t, "delete") })
	})
}

func TestBboltCanMergeTheLastLeafWhenBranchesJustOverflow(t *testing.T) {
	var history []Change
	for i := range int64(branchFanOut + 1) {
		history = append(history, put(i+2, "k", leafBytes/2))
	}
	history = append(history, put(1000, "small enough to be merged", 1))
	deleteWithBolt(t, t.TempDir(), history, func(i int) bool { return i == branchFanOut })
}

func TestABumpedRevisionIsARevisionWithoutAChange(t *testing.T) {
	_, history, revision, err := readAll(build(t, []Change{put(2, "a", 1), {Revision: 1002}}, Contents{}))
	if err != nil || revision != 1002 || len(history) != 1 {
		t.Errorf("revision %d, %d changes, %v", revision, len(history), err)
	}
}

func TestBadFilesAreRefusedByName(t *testing.T) {
	good := sample(t)
	set := func(bucket, key, value string) []byte {
		return editWithBolt(t, t.TempDir(), good, func(tx *bbolt.Tx) error { return tx.Bucket([]byte(bucket)).Put([]byte(key), []byte(value)) })
	}
	flipped := sealed(good)
	flipped[bytes.Index(flipped, []byte("vvvv"))]++
	for name, c := range map[string]struct {
		file []byte
		want error
	}{
		"empty":       {nil, ErrNotSnapshot},
		"text":        {bytes.Repeat([]byte("hello\n"), 5000), ErrNotSnapshot},
		"other bbolt": {editWithBolt(t, t.TempDir(), nil, func(*bbolt.Tx) error { return nil }), ErrNotSnapshot},
		"one page":    {good[:writtenPageBytes], ErrTruncated},
		"a page less": {good[:len(good)-writtenPageBytes], ErrTruncated},
		"no checksum": {good, ErrNoChecksum},
		"one bit":     {flipped, ErrCorrupt},
		"revision":    {set(keyBucket, "x", "y"), ErrCorrupt},
		"pair":        {set(keyBucket, string(Change{Revision: 9}.appendName(nil)), string(put(8, "k", 1).KeyValue)), ErrCorrupt},
		"lease":       {set(leaseBucket, "12345678", "\x08\x01"), ErrCorrupt},
		"auth switch": {set(authBucket, authEnabledRow, "on"), ErrCorrupt},
		"user":        {set(usersBucket, "eve", "\xff"), ErrCorrupt},
	} {
		db, _, _, err := readAll(c.file)
		if err == nil {
			err = db.Verify()
		}
		if !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
	if _, _, _, err := readAll(set(metaBucket, storageVersionRow, "3.8.0")); err == nil {
		t.Error("a newer storage version was read")
	}
}

// checkSound reads a file that may be damaged. Whatever is accepted must be in order.
func checkSound(t *testing.T, file []byte) (accepted bool) {
	db, history, revision, err := readAll(file)
	if err != nil {
		return false
	}
	_, err = db.Status()
	ascending := slices.IsSortedFunc(history, func(a, b Change) int { return bytes.Compare(a.appendName(nil), b.appendName(nil)) })
	if !ascending || (len(history) > 0 && history[len(history)-1].Revision > revision) {
		t.Errorf("accepted a history that is out of order, or beyond revision %d", revision)
	}
	return err == nil
}

func TestDamageToAnyPageHeaderOrTableGivesAnErrorOrASoundHistory(t *testing.T) {
	file := build(t, []Change{put(2, "a", leafBytes/2), put(3, "b", leafBytes/2), put(4, "c", 1)}, sampleContents)
	refused := 0
	for page := 0; page < len(file); page += writtenPageBytes {
		for at := page; at < page+nodeHeaderBytes+4*elementBytes; at++ {
			for _, mask := range []byte{0x01, 0xff} {
				file[at] ^= mask
				if !checkSound(t, file) {
					refused++
				}
				file[at] ^= mask
			}
		}
	}
	if refused < 500 {
		t.Errorf("only %d kinds of damage were noticed", refused)
	}
}

func TestATreeThatLoopsIsRefused(t *testing.T) {
	file := sample(t)
	db, _, _, err := readAll(file)
	check(t, err)
	root := le.Uint64(db.bolt.buckets[keyBucket])
	le.PutUint64(file[root*writtenPageBytes+nodeHeaderBytes+8:], root)
	if _, _, _, err := readAll(file); !errors.Is(err, ErrCorrupt) {
		t.Errorf("got %v", err)
	}
}

func FuzzOpen(f *testing.F) {
	small := build(f, []Change{put(2, "a", 1), put(3, "b", 1)}, sampleContents)
	f.Add(small)
	// bbolt stores small buckets inline, which our writer never does.
	f.Add(editWithBolt(f, f.TempDir(), small, func(tx *bbolt.Tx) error {
		return tx.Bucket([]byte(keyBucket)).Delete(Change{Revision: 2}.appendName(nil))
	}))
	f.Fuzz(func(t *testing.T, file []byte) { checkSound(t, file) })
}
