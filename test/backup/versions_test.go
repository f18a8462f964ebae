//go:build clients

package backup_test

import (
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// forEachEtcd leaves out etcd 3.7 unless asked, since the tests without a build tag cover it.
func forEachEtcd(t *testing.T, with37 bool, test func(*testing.T, testbed.EtcdVersion)) {
	t.Parallel()
	for _, etcd := range testbed.EtcdVersions(t) {
		if with37 || etcd.Name != "3.7" {
			t.Run(etcd.Name, func(t *testing.T) {
				t.Parallel()
				test(t, etcd)
			})
		}
	}
}

func TestSnapshotsGoFromEveryEtcdToTenureAndBack(t *testing.T) {
	forEachEtcd(t, true, func(t *testing.T, etcd testbed.EtcdVersion) {
		tenure := testbed.Tenure(t)
		source := start(t, etcd.Server, 1, quickElections...)
		populate(t, source)
		want := portray(t, source, source.Members[0])
		in := startRestored(t, tenure, 1, tenure, save(t, tenure, source))
		want.wantIn(t, in)

		back := lay(t, etcd.Server, 1, quickElections...)
		restore(t, etcd.Restorer, save(t, tenure, in), back)
		back.Start()
		want.wantIn(t, back)
		put(t, back.Client(), "k", "v")
		back.Members[0].Stop()
		back.Start()
		wantValue(t, back.Client(), "k", "v")
	})
}

func TestAClusterOfEveryEtcdChangesInPlaceUnderLoad(t *testing.T) {
	forEachEtcd(t, false, func(t *testing.T, etcd testbed.EtcdVersion) { changeUnderLoad(t, etcd.Server) })
}

func TestEveryEtcdCanBePutBackWhileALearnerWaits(t *testing.T) {
	forEachEtcd(t, false, func(t *testing.T, etcd testbed.EtcdVersion) { putBackWithALearner(t, etcd.Server) })
}

func TestKilledMembersOfEveryEtcdLoseNothing(t *testing.T) {
	forEachEtcd(t, false, func(t *testing.T, etcd testbed.EtcdVersion) { killAndChange(t, etcd.Server) })
}

func TestNobodyFoundsAClusterBesideAnyEtcd(t *testing.T) {
	forEachEtcd(t, false, func(t *testing.T, etcd testbed.EtcdVersion) { startOnTheWrongDirectory(t, etcd.Server) })
}

func TestEveryEtcdRefusesTenuresDirectory(t *testing.T) {
	forEachEtcd(t, false, func(t *testing.T, etcd testbed.EtcdVersion) { rollBackByMistake(t, etcd.Server) })
}
