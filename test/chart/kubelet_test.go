//go:build clients && linux

package chart

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// Pods share the machine's loopback, where each has an address of its own.
const (
	serviceIP = "127.77.0.1"
	backupIP  = "127.77.0.2"
	maxPods   = 5
)

func memberIP(ordinal int) string { return fmt.Sprint("127.77.0.", 10+ordinal) }

// pod is as much of a Pod as the kubelet reads.
type pod struct {
	Metadata struct {
		Name, UID, DeletionTimestamp string
		Labels                       map[string]string
	}
	Spec struct {
		NodeName, ServiceAccountName, Hostname, Subdomain string
		SecurityContext                                   struct{ RunAsUser, RunAsGroup int }
		Containers                                        []containerSpec
		Volumes                                           []volume
	}
}

// kubelet runs the pods of one namespace. It works only while the test is in until.
type kubelet struct {
	t         *testing.T
	plane     *plane
	namespace string
	// dir holds the image, the volumes and each container's root.
	dir        string
	containers map[string]*container
	// down holds the pods whose machine is off.
	down map[string]bool
	// endpoints are the addresses of the members that are ready.
	endpoints atomic.Pointer[[]string]
}

func newKubelet(t *testing.T, p *plane, namespace string, clientPort int) *kubelet {
	k := &kubelet{t: t, plane: p, namespace: namespace, dir: t.TempDir(), containers: map[string]*container{}, down: map[string]bool{}}
	k.endpoints.Store(new([]string))
	k.buildImage()
	k.serveClusterIP(strconv.Itoa(clientPort))
	return k
}

func (k *kubelet) core(resource string) string {
	return "/api/v1/namespaces/" + k.namespace + "/" + resource
}

func (k *kubelet) try(method, path string, body, result any) error {
	var text string
	if body != nil {
		text = string(toJSON(k.t, body))
	}
	return k.plane.Do(k.t.Context(), method, path, text, result)
}

func (k *kubelet) call(method, path string, body, result any) {
	k.t.Helper()
	check(k.t, k.try(method, path, body, result))
}

// race is call for an object that a controller may have just changed or deleted.
// The next turn sees to that.
func (k *kubelet) race(method, path string, body, result any) (won bool) {
	k.t.Helper()
	err := k.try(method, path, body, result)
	var refusal *testbed.KubeError
	if errors.As(err, &refusal) && (refusal.Code == http.StatusNotFound || refusal.Code == http.StatusConflict) {
		return false
	}
	check(k.t, err)
	return true
}

// until runs the pods until a condition holds.
func (k *kubelet) until(what string, holds func() error) {
	k.t.Helper()
	testbed.Eventually(k.t, what, func() error {
		k.turn()
		return holds()
	})
}

func (k *kubelet) turn() {
	var list struct{ Items []pod }
	k.call(http.MethodGet, k.core("pods"), nil, &list)
	for name, c := range k.containers {
		if !slices.ContainsFunc(list.Items, func(p pod) bool { return p.Metadata.UID == c.pod.Metadata.UID }) {
			c.remove()
			delete(k.containers, name)
		}
	}
	var endpoints []string
	for _, p := range list.Items {
		if k.runPod(p) && p.isMember() {
			endpoints = append(endpoints, k.containers[p.Metadata.Name].ip)
		}
	}
	k.endpoints.Store(&endpoints)
}

// runPod takes a pod one step on its way, and reports whether it is ready.
func (k *kubelet) runPod(p pod) (ready bool) {
	name := p.Metadata.Name
	path := k.core("pods/" + name)
	c := k.containers[name]
	switch {
	case p.Spec.NodeName == "":
		k.race(http.MethodPost, path+"/binding", object{"metadata": object{"name": name}, "target": object{"name": "local"}}, nil)
	case p.Metadata.DeletionTimestamp != "" && c != nil && c.running():
		// The grace period never ends here, so a pod that will not stop fails the test.
		if !c.stopping {
			c.process.Signal(syscall.SIGTERM)
		}
		c.stopping = true
	case p.Metadata.DeletionTimestamp != "":
		k.race(http.MethodDelete, path, object{"gracePeriodSeconds": 0, "preconditions": object{"uid": p.Metadata.UID}}, nil)
	case c == nil:
		if !k.down[name] && k.hasClaims(p) {
			k.containers[name] = k.newContainer(p)
		}
	default:
		switch {
		case k.down[name]:
			c.kill()
		case !c.running():
			c.start()
		}
		ready = c.probe()
		if ready != c.reportedReady && k.reportReady(path, ready) {
			c.reportedReady = ready
		}
	}
	return ready
}

func (p pod) isMember() bool { return p.Metadata.Labels["app.kubernetes.io/component"] == "member" }

// members counts the members' pods that have a container.
func (k *kubelet) members() (count int) {
	for _, c := range k.containers {
		if c.pod.isMember() {
			count++
		}
	}
	return count
}

func (k *kubelet) reportReady(path string, ready bool) bool {
	var current object
	if !k.race(http.MethodGet, path, nil, &current) {
		return false
	}
	status := current["status"].(object)
	status["phase"] = "Running"
	status["conditions"] = []object{{"type": "Ready", "status": map[bool]string{true: "True", false: "False"}[ready]}}
	return k.race(http.MethodPut, path+"/status", current, nil)
}

func (k *kubelet) hasClaims(p pod) bool {
	return !slices.ContainsFunc(p.Spec.Volumes, func(v volume) bool {
		claim := v.PersistentVolumeClaim.ClaimName
		return claim != "" && !k.race(http.MethodGet, k.core("persistentvolumeclaims/"+claim), nil, nil)
	})
}

// claimDir returns where a claim's files are while no pod has them.
func (k *kubelet) claimDir(name string) string {
	var claim struct{ Metadata struct{ UID string } }
	k.call(http.MethodGet, k.core("persistentvolumeclaims/"+name), nil, &claim)
	dir := filepath.Join(k.dir, claim.Metadata.UID)
	check(k.t, os.MkdirAll(dir, 0o700))
	return dir
}

// hosts stands in for the cluster's DNS.
func (k *kubelet) hosts(subdomain string) string {
	suffix := "." + k.namespace + ".svc.cluster.local\n"
	text := serviceIP + " tenure" + suffix
	for ordinal := range maxPods {
		text += fmt.Sprintf("%s tenure-%d.%s%s", memberIP(ordinal), ordinal, cmp.Or(subdomain, "tenure-headless"), suffix)
	}
	return text
}

// serveClusterIP stands in for kube-proxy: it passes each connection to a ready member.
func (k *kubelet) serveClusterIP(port string) {
	listener, err := net.Listen("tcp", net.JoinHostPort(serviceIP, port))
	check(k.t, err)
	var running sync.WaitGroup
	k.t.Cleanup(func() {
		_ = listener.Close()
		running.Wait() // The pods have been killed by now, which ends their connections.
	})
	running.Go(func() {
		for turn := 0; ; turn++ {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			endpoints := *k.endpoints.Load()
			if len(endpoints) == 0 {
				_ = client.Close()
				continue
			}
			address := net.JoinHostPort(endpoints[turn%len(endpoints)], port)
			running.Go(func() { relay(client, address) })
		}
	})
}

func relay(client net.Conn, address string) {
	defer client.Close()
	server, err := net.DialTimeout("tcp", address, time.Second)
	if err != nil {
		return
	}
	var sending sync.WaitGroup
	sending.Go(func() {
		_, _ = io.Copy(server, client)
		_ = server.Close()
	})
	_, _ = io.Copy(client, server)
	_ = client.Close()
	sending.Wait()
}

// exec is kubectl exec.
func (k *kubelet) exec(name string, line ...string) (string, error) {
	c := k.containers[name]
	if c == nil {
		return "", errors.New(name + " has no container")
	}
	output, err := c.command(line).CombinedOutput()
	return strings.TrimSpace(string(output)), err
}
