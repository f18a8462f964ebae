package peer

import (
	"fmt"

	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

// otherClusterWords refuse a member of another cluster. They take the ID of the
// cluster that refuses, and then the caller's.
const otherClusterWords = "cluster ID mismatch: this is %x, not %x"

// noteOtherCluster warns, in etcd's words, a member whose cluster has been replaced
// by another. Bitnami's start script then deletes its data, so one stranger at a
// reused address must not be enough: a single other cluster has to answer for
// half of the voters, and no member of this one may have been reached.
func (t *Transport) noteOtherCluster(answer error, hello wire.Hello) {
	var theirs, ours uint64
	_, err := fmt.Sscanf(status.Convert(answer).Message(), otherClusterWords, &theirs, &ours)
	l := t.link(hello.To)
	if err != nil || theirs == 0 || ours != hello.ClusterID || l == nil {
		return
	}
	l.otherCluster.Store(theirs)

	voters := t.currentCluster().Voters()
	replaced := 0
	for _, id := range voters {
		if other := t.link(id); other != nil && other.otherCluster.Load() == theirs {
			replaced++
		}
	}
	if replaced == 0 || 2*replaced < len(voters) || t.hasLinked.Load() {
		return
	}
	t.outcastWarning.Do(func() {
		t.cfg.Logger.Warn("another cluster answers at the URLs of this one's members",
			"local-cluster-id", hex(ours), "remote-cluster-id", hex(theirs), "error", "cluster ID mismatch")
	})
}
