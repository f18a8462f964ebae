package member

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// shaped builds a cluster with IDs from 1: "v" is a voter, "u" a voter that
// never started, and "l" a learner.
func shaped(shape string) *Cluster {
	c := &Cluster{ID: 9, Format: wire.Format1}
	for i, kind := range shape {
		m := Member{ID: uint64(i + 1), PeerURLs: urls(i + 1), Learner: kind == 'l'}
		if kind != 'u' {
			m.Name = "started"
		}
		c.Members = append(c.Members, m)
	}
	return c
}

func urls(n int) []string { return []string{"http://" + strings.Repeat("h", n) + ":2380"} }

// apply also checks that c is untouched and that the rows match the result.
func apply(t *testing.T, c *Cluster, cmd wire.Command) (*Cluster, proto.Message, error) {
	t.Helper()
	s := store.NewMemory()
	b := s.NewBatch()
	c.Save(b)
	before := string(c.Marshal())
	next, resp, refusal := c.Apply(b, &cmd)
	if err := b.Commit(); err != nil {
		t.Fatal(err)
	}
	if string(c.Marshal()) != before || (refusal != nil && next != c) {
		t.Fatal("the old cluster was modified or replaced")
	}
	if loaded, err := Load(s); err != nil || string(loaded.Marshal()) != string(next.Marshal()) {
		t.Fatalf("loaded %+v, %v; want %+v", loaded, err, next)
	}
	return next, resp, refusal
}

func mustApply(t *testing.T, c *Cluster, cmds ...wire.Command) *Cluster {
	t.Helper()
	for _, cmd := range cmds {
		var err error
		if c, _, err = apply(t, c, cmd); err != nil {
			t.Fatal(err)
		}
	}
	return c
}

func TestDefaultFlagsGiveTheIDsThatEtcdHas(t *testing.T) {
	c, err := Initial("etcd-cluster", map[string][]string{"default": {"http://localhost:2380"}})
	if err != nil || c.ID != 0xcdf818194e3a8c32 || c.Members[0].ID != 0x8e9e05c52164694d {
		t.Fatalf("got %+v, %v", c, err)
	}
}

func TestImpossibleInitialClustersAreRefused(t *testing.T) {
	for _, founders := range []map[string][]string{{}, {"a": nil}, {"a": urls(1), "b": append(urls(2), urls(1)...)}} {
		if _, err := Initial("", founders); err == nil {
			t.Errorf("%v was accepted", founders)
		}
	}
}

func TestMemberJoinsAsLearnerIsPromotedAndLeaves(t *testing.T) {
	c := mustApply(t, shaped("v"),
		Add(Member{ID: 7, PeerURLs: urls(7), Learner: true}, 1),
		Publish(Member{ID: 7, Name: "first", DiskID: 70}),
		Publish(Member{ID: 7, Name: "second", ClientURLs: urls(9), DiskID: 71}),
		Update(7, append(urls(7), urls(8)...)))
	want := Member{ID: 7, Name: "second", PeerURLs: append(urls(7), urls(8)...), ClientURLs: urls(9), Learner: true, DiskID: 70}
	if got, _ := c.Get(7); !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
	c = mustApply(t, c, Promote(7), Remove(1))
	if !slices.Equal(c.Voters(), []uint64{7}) || len(c.Learners()) != 0 || !c.IsRemoved(1) {
		t.Fatalf("got %+v", c)
	}
}

func TestInvalidChangesAreRefused(t *testing.T) {
	c := mustApply(t, shaped("vlv"), Remove(3))
	for name, test := range map[string]struct {
		cmd  wire.Command
		want error
	}{
		"add a used ID":      {Add(Member{ID: 1, PeerURLs: urls(5)}, 1), rpctypes.ErrGRPCMemberExist},
		"add a retired ID":   {Add(Member{ID: 3, PeerURLs: urls(5)}, 1), rpctypes.ErrGRPCMemberNotFound},
		"add a used URL":     {Add(Member{ID: 5, PeerURLs: urls(2)}, 1), rpctypes.ErrGRPCPeerURLExist},
		"add no URL":         {Add(Member{ID: 5}, 1), rpctypes.ErrGRPCMemberBadURLs},
		"add a learner more": {Add(Member{ID: 5, PeerURLs: urls(5), Learner: true}, 1), rpctypes.ErrGRPCTooManyLearners},
		"take a used URL":    {Update(1, urls(2)), rpctypes.ErrGRPCPeerURLExist},
		"promote a voter":    {Promote(1), rpctypes.ErrGRPCMemberNotLearner},
		"remove a stranger":  {Remove(8), rpctypes.ErrGRPCMemberNotFound},
		"remove the last":    {Remove(1), rpctypes.ErrGRPCMemberNotEnoughStarted},
		"publish if removed": {Publish(Member{ID: 3, Name: "x"}), rpctypes.ErrGRPCMemberNotFound},
	} {
		if _, _, err := apply(t, c, test.cmd); !errors.Is(err, test.want) || !errors.Is(c.Check(&test.cmd), test.want) {
			t.Errorf("%s: got %v, want %v", name, err, test.want)
		}
	}
	for _, kind := range []wire.Kind{wire.Alarm, wire.MemberAdd, wire.Put} {
		if _, _, err := apply(t, c, wire.Command{Kind: kind, Body: []byte{0xff}}); err == nil {
			t.Errorf("a malformed command of kind %d was accepted", kind)
		}
	}
}

func TestOnlyMakesOneVoterAndRetiresTheRest(t *testing.T) {
	c := shaped("vlv").Only(2)
	if len(c.Members) != 1 || !slices.Equal(c.Voters(), []uint64{2}) || !slices.Equal(c.Removed, []uint64{1, 3}) {
		t.Fatalf("got %+v", c)
	}
}

func alarmCommand(action pb.AlarmRequest_AlarmAction, id uint64) wire.Command {
	body, _ := proto.Marshal(&pb.AlarmRequest{Action: action, MemberID: id, Alarm: pb.AlarmType_NOSPACE})
	return wire.Command{Kind: wire.Alarm, Body: body}
}

func TestAlarmLastsUntilEveryMemberIsDisarmed(t *testing.T) {
	const arm, disarm = pb.AlarmRequest_ACTIVATE, pb.AlarmRequest_DEACTIVATE
	c := mustApply(t, shaped("vv"), alarmCommand(arm, 2), alarmCommand(arm, 1), alarmCommand(arm, 1), alarmCommand(disarm, 1))
	if !c.Alarmed(pb.AlarmType_NOSPACE) || c.Alarmed(pb.AlarmType_CORRUPT) || len(c.ListAlarms(pb.AlarmType_NONE)) != 1 {
		t.Fatalf("got %+v", c.Alarms)
	}
	if c = mustApply(t, c, alarmCommand(disarm, 2), alarmCommand(disarm, 2)); len(c.Alarms) != 0 {
		t.Fatalf("got %+v", c.Alarms)
	}
}

func TestRequestedAlarmsAreBounded(t *testing.T) {
	c := shaped("v")
	for id := range uint64(MaxAlarms) {
		c.Alarms = append(c.Alarms, Alarm{Member: id, Type: pb.AlarmType_NOSPACE})
	}
	if _, _, err := apply(t, c, alarmCommand(pb.AlarmRequest_ACTIVATE, MaxAlarms)); !errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
		t.Fatalf("got %v", err)
	}
}

func TestDamagedOrNewerRecordIsRefused(t *testing.T) {
	for _, data := range []string{`{`, `{"format":99}`, `{"members":[{"id":2},{"id":1}]}`} {
		if _, err := Unmarshal([]byte(data)); err == nil {
			t.Errorf("%s was accepted", data)
		}
	}
}

func TestChangesThatWouldLoseTheQuorumAreRefused(t *testing.T) {
	upTo := func(n uint64) func(uint64) bool { return func(id uint64) bool { return id <= n } }
	unstarted, unhealthy := rpctypes.ErrGRPCMemberNotEnoughStarted, rpctypes.ErrGRPCUnhealthy
	for name, test := range map[string]struct{ got, want error }{
		"grow from one":                 {shaped("v").SafeToAdd(false, upTo(1)), nil},
		"add to a healthy three":        {shaped("vvv").SafeToAdd(false, upTo(3)), nil},
		"add with one of three down":    {shaped("vvv").SafeToAdd(false, upTo(2)), unhealthy},
		"add with one of five down":     {shaped("vvvvv").SafeToAdd(false, upTo(4)), nil},
		"add before the last has begun": {shaped("vvu").SafeToAdd(false, upTo(2)), unstarted},
		"add a learner likewise":        {shaped("vvu").SafeToAdd(true, upTo(2)), unhealthy},
		"promote beside one":            {shaped("vl").SafeToPromote(), nil},
		"promote beside unstarted":      {shaped("vuul").SafeToPromote(), unstarted},
		"remove the one that is down":   {shaped("vvv").SafeToRemove(3, upTo(2)), nil},
		"remove a live one instead":     {shaped("vvv").SafeToRemove(2, upTo(2)), unhealthy},
		"remove beside unstarted":       {shaped("vvu").SafeToRemove(2, upTo(2)), unstarted},
		"remove a learner":              {shaped("vl").SafeToRemove(2, upTo(2)), nil},
		"remove the only one":           {shaped("v").SafeToRemove(1, upTo(1)), unstarted},
	} {
		if !errors.Is(test.got, test.want) {
			t.Errorf("%s: got %v, want %v", name, test.got, test.want)
		}
	}
}
