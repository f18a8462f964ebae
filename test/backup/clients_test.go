//go:build clients

package backup_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path/filepath"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestEtcd34sDataSurvivesAMoveToTenureAndOnToEtcd37(t *testing.T) {
	t.Parallel()
	moveInAndOut(t, testbed.Etcd34(t))
}

func TestTenureTakesOverAStoppedEtcd34sDirectory(t *testing.T) {
	t.Parallel()
	takeOver(t, testbed.Etcd34(t))
	takeOver(t, testbed.Etcd34(t), "--snapshot-count=10", "--wal-dir="+filepath.Join(t.TempDir(), "wal"))
	shrinkAndTakeOver(t, testbed.Etcd34(t))
	purgeAndTakeOver(t, testbed.Etcd34(t))
}

func TestAWriteThatIsOnlyInEtcd34sLogStopsTheImport(t *testing.T) {
	t.Parallel()
	refuseUnapplied(t, testbed.Etcd34(t))
}

func TestKeysOfTheV2APIStopTheImport(t *testing.T) {
	t.Parallel()
	for _, purged := range []bool{false, true} {
		c := start(t, testbed.Etcd34(t), 1, "--enable-v2", "--snapshot-count=10")
		m := c.Members[0]
		response, err := c.HTTP().PostForm(m.ClientURL+"/v2/keys/queue", url.Values{"value": {"v"}})
		check(t, err)
		check(t, response.Body.Close())
		if purged {
			stopAndPurgeLog(t, m)
		} else {
			m.Stop()
		}
		m.Flags = nil
		wantTenureToRefuse(t, m, "v2 API")
	}
}

func TestKubernetesSeesTheSameObjectsAfterMovingToTenureAndBack(t *testing.T) {
	tenure, etcd := testbed.Tenure(t), testbed.Etcd(t)
	c := start(t, etcd, 1)
	kube := testbed.StartKube(t, c)
	for round, next := range []struct {
		program, tool string
		size          int
	}{{tenure, tenure, 3}, {etcd, testbed.Etcdutl(t), 1}} {
		createObjects(t, kube, fmt.Sprint("round-", round))
		want := listObjects(t, kube)
		file := save(t, testbed.Etcdctl(t), c)
		kube.Kill()
		c.Kill()

		c = startRestored(t, next.program, next.size, next.tool, file, "--bump-revision=1000000", "--mark-compacted")
		kube = testbed.StartKube(t, c)
		got := listObjects(t, kube)
		if len(want) < 100 || !maps.Equal(got, want) {
			for name := range want {
				if got[name] != want[name] {
					t.Errorf("%s:\n got %s\nwant %s", name, got[name], want[name])
				}
			}
			t.Fatalf("%s serves %d objects, and there were %d", next.program, len(got), len(want))
		}
	}
	createObjects(t, kube, "back-on-etcd")
}

func createObjects(t *testing.T, kube *testbed.Kube, namespace string) {
	t.Helper()
	ctx, base := testbed.Context(t), "/api/v1/namespaces/"+namespace
	check(t, kube.Do(ctx, http.MethodPost, "/api/v1/namespaces", fmt.Sprintf(`{"metadata":{"name":%q}}`, namespace), nil))
	for i := range 20 {
		check(t, kube.Do(ctx, http.MethodPost, base+"/configmaps", fmt.Sprintf(`{"metadata":{"name":"c%d"},"data":{"n":"%[1]d"}}`, i), nil))
	}
	check(t, kube.Do(ctx, http.MethodPut, base+"/configmaps/c1", `{"metadata":{"name":"c1"},"data":{"n":"changed"}}`, nil))
	check(t, kube.Do(ctx, http.MethodDelete, base+"/configmaps/c2", "", nil))
	check(t, kube.Do(ctx, http.MethodPost, base+"/secrets", `{"metadata":{"name":"s"},"stringData":{"a":"b"}}`, nil))
	// An event is stored on a lease.
	check(t, kube.Do(ctx, http.MethodPost, base+"/events", fmt.Sprintf(`{"metadata":{"name":"e"},"involvedObject":{"namespace":%q}}`, namespace), nil))
}

// listObjects returns whole objects, with their UIDs and resource versions, by name.
func listObjects(t *testing.T, kube *testbed.Kube) map[string]string {
	t.Helper()
	objects := map[string]string{}
	for _, path := range []string{
		"/api/v1/namespaces", "/api/v1/configmaps?fieldSelector=metadata.namespace!=kube-system", "/api/v1/secrets",
		"/api/v1/events?fieldSelector=metadata.name=e",
		"/apis/rbac.authorization.k8s.io/v1/clusterroles", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
	} {
		var list struct{ Items []json.RawMessage }
		check(t, kube.Do(testbed.Context(t), http.MethodGet, path, "", &list))
		for _, item := range list.Items {
			var object struct {
				Metadata struct{ Namespace, Name string }
			}
			check(t, json.Unmarshal(item, &object))
			objects[fmt.Sprint(path, object.Metadata)] = string(item)
		}
	}
	return objects
}
