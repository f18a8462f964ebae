package etcdfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/encoding/protowire"
	"pgregory.net/rapid"
)

// segment builds a log as etcd writes it. Tests in test/backup read etcd's own.
type segment struct {
	data []byte
	crc  uint32
	last uint64
}

const self = 1

// founded returns the log of a member that has bootstrapped a cluster of the given size.
func founded(size uint64) *segment {
	s := new(segment)
	s.record(crcRecord, nil)
	s.record(identityRecord, appendIntField(appendIntField(nil, walMemberID, self), walClusterID, 77))
	for id := range size {
		s.change(raftpb.ConfChangeAddNode, id+1)
	}
	return s
}

func (s *segment) record(kind int64, data []byte) *segment {
	s.crc = crc32.Update(s.crc, castagnoli, data)
	r := appendIntField(appendIntField(nil, recordType, kind), recordCRC, int64(s.crc))
	r = protowire.AppendBytes(protowire.AppendTag(r, recordData, protowire.BytesType), data)
	frame, padding := uint64(len(r)), -len(r)&7
	if padding > 0 {
		frame |= uint64(0x80|padding) << 56
	}
	s.data = slices.Concat(le.AppendUint64(s.data, frame), r, make([]byte, padding))
	return s
}

func (s *segment) entry(kind raftpb.EntryType, data []byte) *segment {
	s.last++
	return s.record(entryRecord, encode(&raftpb.Entry{Type: &kind, Index: &s.last, Data: data}))
}

func (s *segment) change(kind raftpb.ConfChangeType, id uint64) *segment {
	described, _ := json.Marshal(Member{ID: id, PeerURLs: []string{fmt.Sprint("http://m", id)}})
	return s.entry(raftpb.EntryConfChange, encode(&raftpb.ConfChange{Type: &kind, NodeId: &id, Context: described}))
}

func (s *segment) requests(rs ...*request) *segment {
	for _, r := range rs {
		s.entry(raftpb.EntryNormal, encode(r))
	}
	return s
}

type request = pb.InternalRaftRequest

func openDir(t rapid.TB, dbIndex uint64, segments ...[]byte) (*Dir, error) {
	fs := vfs.NewMem()
	write := func(path string, data []byte) {
		check(t, fs.MkdirAll(fs.PathDir(path), 0o700))
		f, err := fs.Create(path, vfs.WriteCategoryUnspecified)
		check(t, err)
		_, err = f.Write(bytes.Clone(data))
		check(t, errors.Join(err, f.Close()))
	}
	contents := sampleContents
	contents.Index = dbIndex
	write("/member/snap/db", build(t, nil, contents))
	for i, data := range segments {
		write(fmt.Sprintf("/member/wal/%d.wal", i), data)
	}
	layout, err := Locate(fs, "/", "")
	check(t, err)
	return OpenDir(layout)
}

var aPut = &request{Put: &pb.PutRequest{Key: []byte("k"), Value: bytes.Repeat([]byte("v"), 3*sectorBytes)}}

func TestEntriesPastTheDatabaseAreRefusedUnlessItShowsTheirEffect(t *testing.T) {
	grant := func(id int64) *request { return &request{LeaseGrant: &pb.LeaseGrantRequest{ID: id}} }
	revoke := func(id int64) *request { return &request{LeaseRevoke: &pb.LeaseRevokeRequest{ID: id}} }
	permit := func(kind authpb.Permission_Type) *request {
		return &request{AuthRoleGrantPermission: &pb.AuthRoleGrantPermissionRequest{Name: "r", Perm: &authpb.Permission{Key: []byte("a"), PermType: kind}}}
	}
	for name, c := range map[string]struct {
		tail []*request
		lost bool
	}{
		"nothing":             {nil, false},
		"a login":             {[]*request{{Authenticate: &pb.InternalAuthenticateRequest{Name: "root"}}}, false},
		"a put":               {[]*request{aPut}, true},
		"a delete":            {[]*request{{DeleteRange: &pb.DeleteRangeRequest{}}}, true},
		"a transaction":       {[]*request{{Txn: &pb.TxnRequest{}}}, true},
		"a lease it has":      {[]*request{grant(5), grant(-1)}, false},
		"a lease it lacks":    {[]*request{grant(6)}, true},
		"a lease that ended":  {[]*request{grant(6), revoke(6)}, false},
		"a lease reused":      {[]*request{revoke(6), grant(6)}, true},
		"a revocation":        {[]*request{revoke(5)}, true},
		"auth as it is":       {[]*request{{AuthUserAdd: &pb.AuthUserAddRequest{Name: "root"}}, permit(authpb.Permission_READ), {AuthEnable: &pb.AuthEnableRequest{}}}, false},
		"a new user":          {[]*request{{AuthUserAdd: &pb.AuthUserAddRequest{Name: "eve"}}}, true},
		"a role taken away":   {[]*request{{AuthUserRevokeRole: &pb.AuthUserRevokeRoleRequest{Name: "root", Role: "r"}}}, true},
		"a wider permission":  {[]*request{permit(authpb.Permission_READWRITE)}, true},
		"a password changing": {[]*request{{AuthUserChangePassword: &pb.AuthUserChangePasswordRequest{Name: "root"}}}, true},
	} {
		_, err := openDir(t, 0, founded(1).requests(c.tail...).data)
		if errors.Is(err, ErrUnapplied) != c.lost || (err != nil) != c.lost {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestOnlyALogAsARestoreLeavesItCountsAsRestored(t *testing.T) {
	snapshot := appendIntField(nil, walSnapshotIndex, 3)
	for name, c := range map[string]struct {
		log  *segment
		want bool
	}{
		"restored":     {founded(3).record(snapshotRecord, snapshot), true},
		"bootstrapped": {founded(3), false},
		"since led":    {founded(3).record(snapshotRecord, snapshot).entry(raftpb.EntryNormal, nil), false},
	} {
		d, err := openDir(t, 0, c.log.data)
		check(t, err)
		if d.Restored != c.want || len(d.Members) != 3 || d.MemberID != self || d.ClusterID != 77 {
			t.Errorf("%s: got %+v", name, d)
		}
	}
}

func TestOnlyTheVeryEndOfALogMayBeTorn(t *testing.T) {
	log := founded(1)
	whole := len(log.data)
	log.requests(aPut)
	blanked := slices.Concat(log.data[:2*sectorBytes], make([]byte, 8*sectorBytes))
	for _, torn := range [][]byte{log.data[:whole+3], log.data[:whole+100], blanked} {
		if _, err := openDir(t, 0, torn); err != nil {
			t.Errorf("a torn end: %v", err)
		}
		if _, err := openDir(t, 0, torn, nil); !errors.Is(err, errTorn) {
			t.Errorf("a tear before the last segment: %v", err)
		}
	}
	log.data[whole+100]++
	if _, err := openDir(t, 0, log.data); !errors.Is(err, ErrCorrupt) {
		t.Errorf("a changed byte: %v", err)
	}
}

func TestALogThatDoesNotMeetItsDatabaseIsRefused(t *testing.T) {
	if _, err := openDir(t, 9, founded(1).data); err == nil {
		t.Error("the database is ahead of the log")
	}
	gap := founded(1)
	gap.last = 20
	if _, err := openDir(t, 9, gap.entry(raftpb.EntryNormal, nil).data); !errors.Is(err, ErrUnapplied) {
		t.Errorf("the log skips entries: %v", err)
	}
}

func TestAnOverwrittenEntryIsNoLoss(t *testing.T) {
	log := founded(1).requests(aPut)
	log.last--
	_, err := openDir(t, 0, log.entry(raftpb.EntryNormal, nil).data)
	check(t, err)
}

func FuzzOpenDir(f *testing.F) {
	f.Add(founded(2).change(raftpb.ConfChangeRemoveNode, 2).data, encode(&request{AuthEnable: &pb.AuthEnableRequest{}}))
	f.Fuzz(func(t *testing.T, log, entry []byte) {
		// The second form gets damage past the checksums.
		for _, data := range [][]byte{log, founded(1).record(entryRecord, entry).entry(raftpb.EntryNormal, entry).data} {
			d, err := openDir(t, 0, data)
			if err == nil && !slices.ContainsFunc(d.Members, func(m Member) bool { return m.ID == d.MemberID }) {
				t.Errorf("accepted a directory whose member is not among %v", d.Members)
			}
		}
	})
}
