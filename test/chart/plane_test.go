//go:build clients && linux

package chart

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func toJSON(t *testing.T, value any) []byte {
	t.Helper()
	encoded, err := json.Marshal(value)
	check(t, err)
	return encoded
}

// object is a Kubernetes object, or values for the chart.
type object = map[string]any

func chartDir(t *testing.T) string { return filepath.Join(testbed.Root(t), "deploy/helm/tenure") }

// helm runs Helm with none of the caller's repositories, plugins or clusters.
func helm(t *testing.T, args ...string) (string, error) {
	t.Helper()
	path := os.Getenv("TESTBED_HELM")
	if path == "" {
		t.Fatal("TESTBED_HELM is not set: run this test with test/clients/run, which installs the program")
	}
	cmd := testbed.Command(path, args...)
	cmd.Env = []string{"HOME=" + t.TempDir()}
	return testbed.Launch(t, cmd).Output()
}

func valuesFlag(t *testing.T, values object) string {
	return "--values=" + testbed.WriteFile(t, "values.json", toJSON(t, values))
}

// plane is a Kubernetes control plane with no nodes.
type plane struct {
	*testbed.Kube
	kubeconfig string
}

func startPlane(t *testing.T) *plane {
	// With that plugin off, a test can delete the claim of a pod that still exists.
	kube := testbed.StartKube(t, testbed.Start(t, testbed.Options{}), "--disable-admission-plugins=StorageObjectInUseProtection")
	p := &plane{Kube: kube}
	p.kubeconfig = testbed.WriteFile(t, "kubeconfig", toJSON(t, object{
		"apiVersion": "v1", "kind": "Config", "current-context": "test",
		"clusters": []object{{"name": "test", "cluster": object{"server": kube.URL, "certificate-authority": kube.CAFile}}},
		"users":    []object{{"name": "test", "user": object{"token": kube.Token}}},
		"contexts": []object{{"name": "test", "context": object{"cluster": "test", "user": "test"}}},
	}))
	// The Prometheus Operator's resource, without its schema.
	check(t, kube.Do(t.Context(), http.MethodPost, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", `{
		"metadata": {"name": "servicemonitors.monitoring.coreos.com"},
		"spec": {
			"group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
			"versions": [{"name": "v1", "served": true, "storage": true,
				"schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]
		}}`, nil))
	controllers := filepath.Join(filepath.Dir(os.Getenv("TESTBED_KUBE_APISERVER")), "kube-controller-manager")
	testbed.Launch(t, testbed.Command(controllers, "--kubeconfig="+p.kubeconfig, "--leader-elect=false", "--secure-port=0",
		"--controllers=statefulset,deployment,replicaset,disruption,garbagecollector,serviceaccount"))
	return p
}

// release is the chart, installed under the name "tenure" in a namespace of its own.
type release struct {
	*kubelet
	values    object
	clusterID uint64
}

// newRelease begins a parallel test. Its namespace admits only pods that meet
// Kubernetes' strictest security standard.
func (p *plane) newRelease(t *testing.T, namespace string, values object) *release {
	t.Parallel()
	ports := object{"client": testbed.Port(t), "peer": testbed.Port(t), "metrics": testbed.Port(t)}
	values["ports"] = ports
	r := &release{kubelet: newKubelet(t, p, namespace, ports["client"].(int)), values: values}
	r.call(http.MethodPost, "/api/v1/namespaces",
		object{"metadata": object{"name": namespace, "labels": object{"pod-security.kubernetes.io/enforce": "restricted"}}}, nil)
	return r
}

func (r *release) helm(args ...string) {
	r.t.Helper()
	if output, err := helm(r.t, append(args, "--kubeconfig="+r.plane.kubeconfig, "--namespace="+r.namespace)...); err != nil {
		r.t.Fatalf("helm %s: %v\n%s", args[0], err, output)
	}
}

// apply installs or upgrades, with one value changed.
func (r *release) apply(key string, value any) {
	r.t.Helper()
	r.values[key] = value
	r.helm("upgrade", "--install", "--force-conflicts", "tenure", chartDir(r.t), valuesFlag(r.t, r.values))
}

func (r *release) statefulSet() string {
	return "/apis/apps/v1/namespaces/" + r.namespace + "/statefulsets/tenure"
}

// scale does what kubectl scale does, behind Helm's back.
func (r *release) scale(replicas int) {
	r.t.Helper()
	r.call(http.MethodPut, r.statefulSet()+"/scale", object{
		"apiVersion": "autoscaling/v1", "kind": "Scale", "metadata": object{"name": "tenure"}, "spec": object{"replicas": replicas},
	}, nil)
}

// loseVolume is the end of a pod's machine and disk, after which the pod is made anew.
func (r *release) loseVolume(name string) {
	r.t.Helper()
	r.call(http.MethodDelete, r.core("persistentvolumeclaims/data-"+name), nil, nil)
	if c := r.containers[name]; c != nil {
		c.kill()
		r.call(http.MethodDelete, r.core("pods/"+name+"?gracePeriodSeconds=0"), nil, nil)
		r.until("the old "+name+" to go", func() error { return errorUnless(r.containers[name] != c, "it is still there") })
	}
}

func errorUnless(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func (r *release) awaitLog(name, text string) {
	r.t.Helper()
	r.until(name+" to log "+text, func() error {
		c := r.containers[name]
		return errorUnless(c != nil && c.process != nil && strings.Contains(c.process.Log(), text), "it has not")
	})
}

// awaitPods waits until the StatefulSet has rolled out so many pods, and has no others.
func (r *release) awaitPods(replicas int) {
	r.t.Helper()
	r.until(fmt.Sprint(replicas, " ready pods"), func() error {
		var set struct {
			Metadata struct{ Generation int }
			Status   struct{ ObservedGeneration, Replicas, UpdatedReplicas int }
		}
		r.call(http.MethodGet, r.statefulSet(), nil, &set)
		s := set.Status
		ready := len(*r.endpoints.Load())
		rolledOut := s.ObservedGeneration == set.Metadata.Generation && s.Replicas == replicas && s.UpdatedReplicas == replicas
		return errorUnless(rolledOut && ready == replicas && r.members() == replicas, "%d are ready, and the status is %+v", ready, s)
	})
}

// awaitCluster waits until so many pods are all the members of the cluster that
// was first installed, and still have its key. It returns their IDs by name.
func (r *release) awaitCluster(replicas int) (ids map[string]uint64) {
	r.t.Helper()
	r.awaitPods(replicas)
	var list struct {
		Header struct {
			ClusterID uint64 `json:"cluster_id"`
		}
		Members []struct {
			ID        uint64
			Name      string
			IsLearner bool
		}
	}
	r.until("as many voters as pods", func() error {
		output, err := r.exec("tenure-0", "etcdctl", "member", "list", "--write-out=json")
		if err != nil {
			return fmt.Errorf("%w: %s", err, output)
		}
		list.Members = nil
		check(r.t, json.Unmarshal([]byte(output[strings.LastIndex(output, `{"header"`):]), &list))
		ids = map[string]uint64{}
		for _, m := range list.Members {
			if !m.IsLearner && r.containers[m.Name] != nil {
				ids[m.Name] = m.ID
			}
		}
		return errorUnless(len(ids) == replicas && len(list.Members) == replicas, "the members are %+v", list.Members)
	})
	if r.clusterID == 0 {
		r.clusterID = list.Header.ClusterID
		r.etcdctl("tenure-0", "put", "key", "kept")
	}
	if list.Header.ClusterID != r.clusterID {
		r.t.Fatalf("this is cluster %x, and %x was installed", list.Header.ClusterID, r.clusterID)
	}
	for name := range ids {
		if got := r.etcdctl(name, "get", "key"); !strings.Contains(got, "key\nkept") {
			r.t.Fatalf("%s has lost the key: %q", name, got)
		}
	}
	return ids
}

// etcdctl is "kubectl exec POD -- etcdctl ARGS". It rides out an election.
func (r *release) etcdctl(name string, args ...string) (output string) {
	r.t.Helper()
	r.until("etcdctl "+args[0], func() (err error) {
		output, err = r.exec(name, append([]string{"etcdctl"}, args...)...)
		return errorUnless(err == nil, "%v: %s", err, output)
	})
	return output
}
