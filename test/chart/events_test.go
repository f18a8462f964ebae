//go:build clients && linux

package chart

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestChartKeepsOneClusterThroughEveryEvent(t *testing.T) {
	p := startPlane(t)
	t.Run("restarts and lost volumes", p.restartsAndLostVolumes)
	t.Run("scaling", p.scaling)
	t.Run("reinstalling", p.reinstalling)
	t.Run("own secrets and a restore", p.ownSecretsAndRestore)
}

func (p *plane) restartsAndLostVolumes(t *testing.T) {
	r := p.newRelease(t, "defaults", object{
		"serviceMonitor": object{"enabled": true},
		"backup":         object{"enabled": true, "target": backupTarget, "existingClaim": "backup"},
	})
	r.createClaim("backup")
	r.apply("replicas", 3)
	ids := r.awaitCluster(3)
	if output, err := r.exec("tenure-0", "etcdctl", "auth", "status"); err != nil || !strings.Contains(output, "Status: true") {
		t.Fatalf("auth is not on: %v: %s", err, output)
	}

	t.Log("a rolling update, an eviction and a crash remove nobody")
	secrets := func() string {
		return string(toJSON(t, []any{r.secret("tenure-root"), r.secret("tenure-tls"), r.secret("tenure-peer-tls")}))
	}
	before := secrets()
	odd := `--distributed-tracing-service-name=$(POD_NAME) $$ "a": 'b' #c`
	r.apply("extraArgs", []string{odd})
	r.awaitPods(3)
	if c := r.containers["tenure-0"]; c.expand(c.spec.Args[len(c.spec.Args)-1]) != odd || secrets() != before {
		t.Fatalf("the upgrade changed the secrets, or the user's text in %q", c.spec.Args)
	}
	r.until("the budget to allow an eviction", func() error { return r.evict("tenure-2") })
	if err := r.evict("tenure-1"); err == nil || !strings.Contains(err.Error(), "disruption budget") {
		t.Fatalf("a second eviction got %v", err)
	}
	r.containers["tenure-1"].kill()
	if after := r.awaitCluster(3); !maps.Equal(after, ids) {
		t.Fatalf("the members went from %x to %x", ids, after)
	}

	t.Log("pod 0 loses its volume while the others are down")
	r.down = map[string]bool{"tenure-1": true, "tenure-2": true}
	r.loseVolume("tenure-0")
	r.awaitLog("tenure-0", "waiting to join the cluster")
	clear(r.down)
	after := r.awaitCluster(3)
	if after["tenure-0"] == ids["tenure-0"] || after["tenure-1"] != ids["tenure-1"] || after["tenure-2"] != ids["tenure-2"] {
		t.Fatalf("the members went from %x to %x", ids, after)
	}
	r.loseVolume("tenure-2")
	r.awaitCluster(3)

	t.Log("the backup has kept up through all of that")
	r.etcdctl("tenure-0", "put", "last", "the last word")
	r.awaitBackupOf("the last word")
}

const backupTarget = "/backup/a $(POD_NAME)"

func (r *release) awaitBackupOf(value string) {
	r.until("a restore to hold "+value, func() error {
		for name, c := range r.containers {
			if c.pod.isMember() || !c.reportedReady {
				continue
			}
			if output, err := r.exec(name, "tenure", "backup", "restore", backupTarget, "--output=/tmp/restored.db"); err != nil {
				return fmt.Errorf("%w: %s", err, output)
			}
			path := filepath.Join(c.root, "tmp/restored.db")
			restored, err := os.ReadFile(path)
			check(r.t, errors.Join(err, os.Remove(path)))
			return errorUnless(bytes.Contains(restored, []byte(value)), "it does not")
		}
		return errors.New("the backup's pod is not ready")
	})
}

func (r *release) evict(name string) error {
	return r.try(http.MethodPost, r.core("pods/"+name+"/eviction"), object{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": object{"name": name}}, nil)
}

func plain() object { return object{"tls": object{"enabled": false}, "auth": object{"enabled": false}} }

func (p *plane) scaling(t *testing.T) {
	r := p.newRelease(t, "scaling", plain())
	r.apply("replicas", 3)
	first := r.awaitCluster(3)["tenure-0"]
	r.scale(5)
	ids := r.awaitCluster(5)

	t.Log("a pod that is down is scaled away")
	r.down["tenure-4"] = true
	r.until("tenure-4 to be down", func() error { return errorUnless(!r.containers["tenure-4"].running(), "it runs") })
	r.scale(4)
	r.awaitCluster(4)
	clear(r.down)

	t.Log("down to one, past the leader and a majority, and back over the old volumes")
	r.moveLeader(ids["tenure-2"])
	r.apply("replicas", 1)
	r.awaitCluster(1)
	r.apply("replicas", 5)
	ids = r.awaitCluster(5)
	if ids["tenure-0"] != first {
		t.Fatalf("scaling replaced pod 0's member: %x", ids)
	}

	t.Log("zero only stops the cluster")
	r.scale(0)
	r.awaitPods(0)
	r.scale(5)
	if after := r.awaitCluster(5); !maps.Equal(after, ids) {
		t.Fatalf("the members went from %x to %x", ids, after)
	}
}

// moveLeader asks each pod, since only the leader takes the request.
func (r *release) moveLeader(id uint64) {
	r.until("the leadership to move", func() error {
		moved := slices.ContainsFunc(slices.Sorted(maps.Keys(r.containers)), func(name string) bool {
			_, err := r.exec(name, "etcdctl", "move-leader", strconv.FormatUint(id, 16))
			return err == nil
		})
		return errorUnless(moved, "no pod would")
	})
}

func (p *plane) reinstalling(t *testing.T) {
	r := p.newRelease(t, "reinstalling", object{"tls": object{"enabled": false}})
	r.apply("replicas", 3)
	r.awaitCluster(3)
	r.helm("uninstall", "tenure")
	r.until("the pods to go", func() error { return errorUnless(len(r.containers) == 0, "%d are left", len(r.containers)) })
	r.loseVolume("tenure-0")

	t.Log("the other volumes have no pod")
	r.apply("replicas", 1)
	r.awaitLog("tenure-0", "volume claim data-tenure-1 may hold one")

	t.Log("their pods are down")
	r.down = map[string]bool{"tenure-1": true, "tenure-2": true}
	r.apply("replicas", 3)
	r.containers["tenure-0"].kill() // A fresh process gives its reason at once.
	r.awaitLog("tenure-0", "pod tenure-1 has not yet said")
	clear(r.down)
	r.awaitCluster(3)
}

func (p *plane) ownSecretsAndRestore(t *testing.T) {
	r := p.newRelease(t, "own", object{
		"tls":  object{"existingSecret": "clients", "existingPeerSecret": "peers", "clientCertAuth": true},
		"auth": object{"rootPassword": `$(POD_NAME) "a": 'b' #c é`},
	})
	for _, name := range []string{"clients", "peers"} {
		r.createCertificate(name)
	}
	r.apply("replicas", 1)
	r.awaitCluster(1)
	r.etcdctl("tenure-0", "snapshot", "save", "/tmp/saved.db")
	snapshot := filepath.Join(r.containers["tenure-0"].root, "tmp/saved.db")

	t.Log("the only pod loses its volume, and does not start empty")
	r.loseVolume("tenure-0")
	r.awaitLog("tenure-0", "the only pod has lost the data of cluster")

	t.Log("a snapshot is restored as the manual says, and the others join")
	r.scale(0)
	r.awaitPods(0)
	r.loseVolume("tenure-0")
	r.createClaim("data-tenure-0")
	peerURL := fmt.Sprintf("https://tenure-0.tenure-headless.own.svc.cluster.local:%d", r.values["ports"].(object)["peer"])
	output, err := testbed.Run(t, testbed.Tenure(t), "snapshot", "restore", snapshot, "--data-dir="+filepath.Join(r.claimDir("data-tenure-0"), "data"),
		"--name=tenure-0", "--initial-advertise-peer-urls="+peerURL, "--initial-cluster=tenure-0="+peerURL)
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	r.scale(2)
	r.awaitPods(2)
	if got := r.etcdctl("tenure-1", "get", "key"); got != "key\nkept" {
		t.Fatalf("after the restore, the new member has %q", got)
	}

	t.Log("one of two volumes is lost, and the cluster goes on from the other as the manual says")
	r.clusterID = 0
	r.awaitCluster(2)
	r.scale(0)
	r.awaitPods(0)
	r.loseVolume("tenure-0")
	survivor := testbed.Launch(t, testbed.Command(testbed.Tenure(t), "--data-dir="+filepath.Join(r.claimDir("data-tenure-1"), "data"),
		"--name=tenure-1", "--force-new-cluster", "--listen-client-urls="+testbed.URL(t), "--listen-peer-urls="+testbed.URL(t)))
	survivor.WaitLog("ready to serve client requests")
	survivor.Stop()
	r.scale(2)
	r.awaitCluster(2)
}

func (r *release) createClaim(name string) {
	r.call(http.MethodPost, r.core("persistentvolumeclaims"), object{
		"metadata": object{"name": name},
		"spec":     object{"accessModes": []string{"ReadWriteOnce"}, "resources": object{"requests": object{"storage": "1Gi"}}},
	}, nil)
}

func (r *release) createCertificate(name string) {
	ca := testbed.NewCA(r.t)
	cert := ca.Issue(name, func(c *x509.Certificate) {
		c.DNSNames = []string{"tenure." + r.namespace + ".svc.cluster.local", "*.tenure-headless." + r.namespace + ".svc.cluster.local"}
	})
	data := map[string][]byte{}
	for key, path := range map[string]string{"ca.crt": ca.File, "tls.crt": cert.CertFile, "tls.key": cert.KeyFile} {
		content, err := os.ReadFile(path)
		check(r.t, err)
		data[key] = content
	}
	r.call(http.MethodPost, r.core("secrets"), object{"metadata": object{"name": name}, "data": data}, nil)
}
