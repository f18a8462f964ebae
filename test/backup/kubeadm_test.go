//go:build clients

package backup_test

import (
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// kubeadmFlags returns what kubeadm 1.34 puts in etcd's static pod beyond the testbed's
// own flags, which are the name, the directory, the URLs, and TLS with client
// certificates on both ports.
func kubeadmFlags(t *testing.T, c *testbed.Cluster, m *testbed.Member, metricsURL string) []string {
	t.Helper()
	peer := c.CA.Issue(m.Name, func(cert *x509.Certificate) { cert.DNSNames = append(cert.DNSNames, m.Name) })
	return []string{
		"--feature-gates=InitialCorruptCheck=true",
		// Each member keeps the list of those that there were when it joined.
		"--initial-cluster=" + c.InitialCluster(),
		"--listen-client-urls=https://" + testbed.Addr(t) + "," + m.ClientURL,
		"--listen-metrics-urls=" + metricsURL,
		"--peer-cert-file=" + peer.CertFile,
		"--peer-key-file=" + peer.KeyFile,
		"--snapshot-count=10000",
		"--watch-progress-notify-interval=5s",
	}
}

func awaitProbe(t *testing.T, c *testbed.Cluster, url string, want int) {
	t.Helper()
	testbed.Eventually(t, url, func() error {
		response, err := c.HTTP().Get(url)
		if err != nil {
			return err
		}
		if response.StatusCode != want {
			err = errors.New(response.Status)
		}
		return errors.Join(err, response.Body.Close())
	})
}

// growAsKubeadmDoes founds a cluster of one, and adds two more as learners that it
// then promotes. It returns each member's URL for probes.
func growAsKubeadmDoes(t *testing.T, etcd string) (c *testbed.Cluster, probes []string) {
	c = testbed.New(t, testbed.Options{Program: etcd, TLS: true})
	first := c.Members[0]
	probes = []string{testbed.URL(t), testbed.URL(t), testbed.URL(t)}
	first.Flags = kubeadmFlags(t, c, first, probes[0])
	first.Start()
	ctx := testbed.Context(t)
	client := first.Client()
	for _, probe := range probes[1:] {
		m := c.NewMember()
		m.Flags = kubeadmFlags(t, c, m, probe)
		var id uint64
		testbed.Eventually(t, "the addition", func() error {
			added, err := client.MemberAddAsLearner(ctx, []string{m.PeerURL})
			if err == nil {
				id = added.Member.ID
			}
			return err
		})
		m.Start()
		testbed.Eventually(t, "the promotion", func() error { return done(client.MemberPromote(ctx, id)) })
		awaitProbe(t, c, probe+"/readyz", http.StatusOK)
	}
	return c, probes
}

func TestKubeadmsThreeMembersChangeInPlaceUnderKubeAPIServer(t *testing.T) {
	t.Parallel()
	c, probes := growAsKubeadmDoes(t, testbed.Etcd36(t))
	// Without the watch cache, every list is the store's own answer.
	kube := testbed.StartKube(t, c, "--watch-cache=false")
	members := membership(t, c.Members[0])
	createObjects(t, kube, "before")

	change(t, c.Members[0])
	awaitProbe(t, c, probes[0]+"/livez", http.StatusOK)
	awaitProbe(t, c, probes[0]+"/readyz", http.StatusServiceUnavailable)
	awaitKube(t, kube)
	createObjects(t, kube, "on-two-members")
	want := listObjects(t, kube)

	change(t, c.Members[1:]...)
	for _, probe := range probes {
		awaitProbe(t, c, probe+"/readyz", http.StatusOK)
	}
	awaitKube(t, kube)
	if got := listObjects(t, kube); len(want) < 150 || !maps.Equal(got, want) {
		t.Errorf("there are %d objects, and they differ from the %d that there were", len(got), len(want))
	}
	if got := membership(t, c.Members[0]); got != members {
		t.Errorf("the members are\n%s\nand were\n%s", got, members)
	}
	for _, m := range c.Members {
		if m.Metric("tenure_member_format") == 0 || strings.Contains(m.Log(), `"level":"fatal"`) {
			t.Errorf("%s logged:\n%s", m.Name, m.Log())
		}
	}
	createObjects(t, kube, "after")
}

// awaitKube waits until kube-apiserver has connected to the store again for each kind of object.
func awaitKube(t *testing.T, kube *testbed.Kube) {
	t.Helper()
	for _, kind := range []string{"namespaces", "configmaps", "secrets", "events"} {
		testbed.Eventually(t, "a list of "+kind, func() error {
			return kube.Do(testbed.Context(t), http.MethodGet, fmt.Sprintf("/api/v1/%s?limit=1", kind), "", nil)
		})
	}
}
