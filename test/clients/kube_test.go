//go:build clients

package clients

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

const configMaps = "/api/v1/namespaces/default/configmaps"

// object holds the fields that these tests read from an object or a list.
type object struct {
	Metadata struct {
		Name, ResourceVersion, Continue string
		RemainingItemCount              int
	}
	Spec  struct{ Size int }
	Items []object
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func hasCode(err error, code int) bool {
	refusal, ok := errors.AsType[*testbed.KubeError](err)
	return ok && refusal.Code == code
}

// startAsKubeadmDoes starts three members with the flags of kubeadm's static pod,
// and waits on the probes that the pod declares.
func startAsKubeadmDoes(t *testing.T) *testbed.Cluster {
	c := testbed.New(t, testbed.Options{Size: 3, TLS: true})
	var probes []string
	for _, m := range c.Members {
		metrics := testbed.URL(t)
		probes = append(probes, metrics+"/livez", metrics+"/readyz")
		m.Flags = []string{
			"--listen-client-urls=https://" + testbed.Addr(t) + "," + m.ClientURL,
			"--listen-metrics-urls=" + metrics,
			"--feature-gates=InitialCorruptCheck=true",
			"--snapshot-count=10000",
			"--watch-progress-notify-interval=5s",
		}
	}
	c.Start()
	for _, probe := range probes {
		testbed.Eventually(t, probe, func() error {
			response, err := c.HTTP().Get(probe)
			if err != nil {
				return err
			}
			if response.StatusCode != http.StatusOK {
				err = errors.New(response.Status)
			}
			return errors.Join(err, response.Body.Close())
		})
	}
	return c
}

// kubernetes is one kube-apiserver on its store. Starting it is slow, so the steps share it.
type kubernetes struct {
	*testbed.Kube
	store *testbed.Cluster
}

func TestKubernetesRunsOnThreeMembers(t *testing.T) {
	t.Parallel()
	store := startAsKubeadmDoes(t)
	// Without the watch cache, lists and watches of ConfigMaps reach the store.
	kube := testbed.StartKube(t, store, "--watch-cache-sizes=configmaps#0", "--event-ttl=3s", "--lease-reuse-duration-seconds=1")
	k := kubernetes{kube, store}
	t.Run("pages of a list share a revision", k.paginate)
	t.Run("a stale update is a conflict", k.conflict)
	t.Run("custom resources", k.customResource)
	t.Run("events expire", k.eventExpiry)
	t.Run("killing the leader loses nothing", k.leaderKill)
}

func (k kubernetes) do(t *testing.T, method, path, body string) (result object) {
	t.Helper()
	check(t, k.Do(testbed.Context(t), method, path, body, &result))
	return result
}

func named(name string) string { return fmt.Sprintf(`{"metadata": {"name": %q}}`, name) }

// watch returns a function that reads the next event as "TYPE name".
func (k kubernetes) watch(t *testing.T, path, resourceVersion string) (next func() string) {
	t.Helper()
	body, err := k.Open(testbed.Context(t), http.MethodGet, path+"?watch=true&resourceVersion="+resourceVersion, "")
	check(t, err)
	t.Cleanup(func() { _ = body.Close() })
	events := json.NewDecoder(body)
	return func() string {
		t.Helper()
		var event struct {
			Type   string
			Object object
		}
		check(t, events.Decode(&event))
		return event.Type + " " + event.Object.Metadata.Name
	}
}

func requireNext(t *testing.T, next func() string, events ...string) {
	t.Helper()
	for _, want := range events {
		if got := next(); got != want {
			t.Fatalf("the watch delivered %q, want %q", got, want)
		}
	}
}

func (k kubernetes) paginate(t *testing.T) {
	var want, got []string
	for i := range 45 {
		want = append(want, k.do(t, http.MethodPost, configMaps, named(fmt.Sprintf("page-%02d", i))).Metadata.Name)
	}
	page := k.do(t, http.MethodGet, configMaps+"?limit=10", "")
	second := configMaps + "?limit=10&continue=" + url.QueryEscape(page.Metadata.Continue)
	next := k.watch(t, configMaps, page.Metadata.ResourceVersion)
	k.do(t, http.MethodDelete, configMaps+"/page-30", "")
	k.do(t, http.MethodPost, configMaps, named("page-99"))

	for {
		for _, item := range page.Items {
			got = append(got, item.Metadata.Name)
		}
		if left := len(want) - len(got); page.Metadata.RemainingItemCount != left {
			t.Fatalf("remainingItemCount is %d, want %d", page.Metadata.RemainingItemCount, left)
		}
		if page.Metadata.Continue == "" {
			break
		}
		page = k.do(t, http.MethodGet, configMaps+"?limit=10&continue="+url.QueryEscape(page.Metadata.Continue), "")
	}
	if !slices.Equal(got, want) {
		t.Fatalf("listed %q, want %q", got, want)
	}
	requireNext(t, next, "DELETED page-30", "ADDED page-99")

	ctx, client := testbed.Context(t), k.store.Client()
	now, err := client.Get(ctx, "any")
	check(t, err)
	_, err = client.Compact(ctx, now.Header.Revision)
	check(t, err)
	if err := k.Do(ctx, http.MethodGet, second, "", nil); !hasCode(err, http.StatusGone) {
		t.Fatalf("continuing a compacted list gave %v", err)
	}
}

func (k kubernetes) conflict(t *testing.T) {
	version := k.do(t, http.MethodPost, configMaps, named("contended")).Metadata.ResourceVersion
	next := k.watch(t, configMaps, version)
	update := `{"metadata": {"name": "contended", "resourceVersion": %q}, "data": {"writer": %q}}`
	k.do(t, http.MethodPut, configMaps+"/contended", fmt.Sprintf(update, version, "first"))
	err := k.Do(testbed.Context(t), http.MethodPut, configMaps+"/contended", fmt.Sprintf(update, version, "second"), nil)
	if !hasCode(err, http.StatusConflict) {
		t.Fatalf("the second update gave %v", err)
	}
	k.do(t, http.MethodDelete, configMaps+"/contended", "")
	requireNext(t, next, "MODIFIED contended", "DELETED contended")
}

func (k kubernetes) customResource(t *testing.T) {
	k.do(t, http.MethodPost, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", `{
		"metadata": {"name": "widgets.example.com"},
		"spec": {
			"group": "example.com", "scope": "Cluster", "names": {"plural": "widgets", "kind": "Widget"},
			"versions": [{"name": "v1", "served": true, "storage": true,
				"schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`)
	const widgets = "/apis/example.com/v1/widgets"
	ctx := testbed.Context(t)
	var list object
	testbed.Eventually(t, "widgets to be served", func() error { return k.Do(ctx, http.MethodGet, widgets, "", &list) })
	testbed.Eventually(t, "the watch cache", func() error {
		return k.Do(ctx, http.MethodGet, widgets+"?resourceVersion=0&labelSelector=any", "", &list)
	})
	next := k.watch(t, widgets, list.Metadata.ResourceVersion)

	k.do(t, http.MethodPost, widgets, `{"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}, "spec": {"size": 3}}`)
	// The cache can answer the list only once a progress notification takes it past this write.
	k.do(t, http.MethodPost, configMaps, named("unrelated"))
	if list := k.do(t, http.MethodGet, widgets, ""); len(list.Items) != 1 || list.Items[0].Spec.Size != 3 {
		t.Fatalf("listed %+v", list)
	}
	k.requireListFromCache(ctx, t, "widgets")
	k.do(t, http.MethodDelete, widgets+"/w", "")
	requireNext(t, next, "ADDED w", "DELETED w")
}

// requireListFromCache fails if kube-apiserver distrusts the store's progress
// notifications, which it otherwise hides by listing from the store.
func (k kubernetes) requireListFromCache(ctx context.Context, t *testing.T, resource string) {
	body, err := k.Open(ctx, http.MethodGet, "/metrics", "")
	check(t, err)
	defer func() { _ = body.Close() }()
	for lines := bufio.NewScanner(body); lines.Scan(); {
		line := lines.Text()
		if strings.HasPrefix(line, `apiserver_watch_cache_consistent_read_total{fallback="false"`) &&
			strings.Contains(line, resource) && strings.Contains(line, `success="true"`) {
			return
		}
	}
	t.Fatalf("no consistent list of %s was served from the watch cache", resource)
}

func (k kubernetes) eventExpiry(t *testing.T) {
	const events = "/api/v1/namespaces/default/events"
	next := k.watch(t, events, k.do(t, http.MethodGet, events, "").Metadata.ResourceVersion)
	k.do(t, http.MethodPost, events, `{"metadata": {"name": "brief"}, "involvedObject": {"kind": "ConfigMap", "namespace": "default", "name": "page-00"}}`)
	requireNext(t, next, "ADDED brief", "DELETED brief")
}

func (k kubernetes) leaderKill(t *testing.T) {
	const secrets, total = "/api/v1/namespaces/default/secrets", 150
	ctx := testbed.Context(t)
	next := k.watch(t, secrets, k.do(t, http.MethodGet, secrets, "").Metadata.ResourceVersion)
	leader := k.store.Leader()
	var want []string
	for i := range total {
		if i == total/3 {
			// From another goroutine, so that it lands within a request.
			kill := time.AfterFunc(2*time.Millisecond, leader.Kill)
			defer kill.Stop()
		}
		name, attempts := fmt.Sprintf("secret-%03d", i), 0
		testbed.Eventually(t, "the creation of "+name, func() error {
			err := k.Do(ctx, http.MethodPost, secrets, named(name), nil)
			if attempts++; attempts > 1 && hasCode(err, http.StatusConflict) {
				return nil // an earlier attempt lost only its answer
			}
			return err
		})
		want = append(want, "ADDED "+name)
	}
	leader.Wait()

	requireNext(t, next, want...)
	if listed := len(k.do(t, http.MethodGet, secrets, "").Items); listed != total {
		t.Fatalf("listed %d of %d secrets", listed, total)
	}
	leader.Start()
	stored, err := leader.Client().Get(ctx, "/registry/secrets/default/", clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil || stored.Count != total {
		t.Fatalf("the restarted member has %v, %v, want %d secrets", stored, err, total)
	}
}
