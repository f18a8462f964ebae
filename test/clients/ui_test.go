//go:build clients

package clients

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var screenshots = flag.String("screenshots", "", "save pictures of `tenure ui` in this directory, after some load")

const (
	markupKey   = `/app/<img src=x onerror="document.title='broken'">`
	markupValue = `<script>document.title='broken'</script>`
)

// startUI returns the link of a new `tenure ui`.
func startUI(t *testing.T, c *testbed.Cluster) (string, *testbed.Process) {
	p := testbed.Launch(t, testbed.Command(testbed.Tenure(t), "ui", "--endpoints", c.Endpoints()[0], "--dial-timeout=30s", "--command-timeout=60s"))
	p.WaitLog("#secret=")
	return regexp.MustCompile(`http://\S+`).FindString(p.Log()), p
}

// populate gives a cluster something for each section to show, and keeps it busy.
func populate(t *testing.T, c *testbed.Cluster) {
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer t.Cleanup(func() {
		stop()
		running.Wait()
	})
	var clients []*clientv3.Client
	for i, agent := range []string{"billing", "reports", "archiver"} {
		config := c.ClientConfig(c.Endpoints()[i%len(c.Members)])
		config.DialOptions = append(config.DialOptions, grpc.WithUserAgent(agent))
		clients = append(clients, testbed.Connect(t, config))
	}
	put := func(key, value string, options ...clientv3.OpOption) {
		_, err := clients[0].Put(ctx, key, value, options...)
		check(t, err)
	}
	put(markupKey, "first")
	put(markupKey, markupValue)
	put("/app/\xff\u202ebinary", "k8s\x00\x01\xfe")
	for i := range 60 {
		put(fmt.Sprintf("/registry/pods/web-%02d", i), strings.Repeat("p", 2000))
	}
	gone, err := clients[0].Grant(ctx, 60)
	check(t, err)
	put("/nodes/7", "", clientv3.WithLease(gone.ID))
	_, err = clients[2].Revoke(ctx, gone.ID)
	check(t, err)

	for i, client := range clients {
		session, err := concurrency.NewSession(client, concurrency.WithTTL(120), concurrency.WithContext(ctx))
		check(t, err)
		put(fmt.Sprintf("/locks/ledger/%x", session.Lease()), "", clientv3.WithLease(session.Lease()))
		running.Go(func() {
			for n := 0; ctx.Err() == nil; n++ {
				// A member is stopped on purpose, so these may fail.
				_, _ = client.Put(ctx, fmt.Sprintf("/registry/events/%d-%d", i, n%100), strings.Repeat("e", 500))
				_, _ = client.Get(ctx, "/registry/pods/", clientv3.WithPrefix(), clientv3.WithLimit(int64(1+10*i)))
				time.Sleep(time.Duration(30+20*i+n/40%3*15) * time.Millisecond)
			}
		})
	}
}

// review checks the view in a wide, light window and in a narrow, dark one.
func (b *browser) review(name string) {
	b.t.Helper()
	for _, w := range []struct {
		width  int
		scheme string
	}{{380, "dark"}, {1200, "light"}} {
		b.window(w.width, 930, w.scheme)
		if b.evaluate("[document.documentElement, ...document.querySelectorAll('.scroll')].some(e => e.scrollWidth > e.clientWidth)") != "false" {
			b.t.Errorf("%s scrolls sideways at %d pixels", name, w.width)
		}
		if *screenshots != "" {
			check(b.t, os.WriteFile(filepath.Join(*screenshots, name+"-"+w.scheme+".png"), b.screenshot(), 0o644))
		}
	}
	if errs := b.errors(); len(errs) > 0 {
		b.t.Errorf("%s: %q", name, errs)
	}
	if odd := regexp.MustCompile(`undefined|NaN|\[object|\bnull\b|\bfalse\b`).FindString(b.text()); odd != "" {
		b.t.Errorf("%s shows %q:\n%s", name, odd, b.text())
	}
}

func TestPageShowsAClusterToSomeoneWithAKeyboard(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	testbed.Eventually(t, "format 2", func() error {
		for _, m := range c.Members {
			if m.Metric("tenure_cluster_format") < 2 {
				return fmt.Errorf("%s is at format 1", m.Name)
			}
		}
		return nil
	})
	populate(t, c)
	link, process := startUI(t, c)
	b := startBrowser(t)
	b.open(link)
	b.await("3 of 3 members up", "leader", "follower", "checks passed", "/registry/pods/")
	if address := b.evaluate("location.href"); strings.Contains(address, "secret") {
		t.Errorf("the address bar still has %s", address)
	}
	testbed.Eventually(t, "the charts", func() error {
		if lines := b.evaluate(`document.querySelectorAll('.line[d*=L]').length`); lines != "18" {
			return fmt.Errorf("%s lines are drawn", lines)
		}
		return nil
	})
	if *screenshots != "" {
		time.Sleep(40 * time.Second)
	}
	b.review("overview")

	b.press("2")
	b.await("billing", "/registry/events/", "Slowest calls")
	b.review("activity")

	b.press("3")
	b.await("3 leases", "archiver", "/locks/ledger/")
	b.review("leases")
	b.follow("Recently ended")
	b.await("revoked", "/nodes/7")
	b.review("ended")
	b.follow(b.evaluate("document.querySelector('td a').innerText"))
	b.await("Revoked by", "archiver", "1 key, deleted at revision")
	b.review("lease")
	b.follow("/nodes/7")
	b.await("The key was created at revision")

	b.press("4")
	b.await("/locks/ledger", "holder", "billing", "waiter 2")
	b.review("locks")
	// What is being typed, and the focus, outlast a refresh.
	b.press("//other")
	before := b.text()
	testbed.Eventually(t, "a refresh", func() error {
		if b.text() == before {
			return fmt.Errorf("the page still shows:\n%s", before)
		}
		return nil
	})
	b.press(enterKey)
	b.await("None with such a name is held.")

	browseKeys(b)

	b.press("1")
	followers := c.Followers()
	followers[0].Kill()
	b.await(followers[0].Name+" is down", "2 of 3 members up", "The cluster still has a leader.", "Examine again")
	b.review("down")
	followers[1].Kill()
	b.await("The cluster has no leader", "1 of 3 voters")
	b.press("4")
	b.await("holder", "may be out of date")
	c.Start()
	b.await("3 of 3 members up")

	keptFromOtherSites(b, link)
	process.Stop()
	b.await("tenure ui does not answer")
}

func browseKeys(b *browser) {
	b.press("5")
	b.await("/registry/", "/app/")
	b.press("//registry/pods/" + enterKey)
	b.await("60 keys", "web-49")
	b.review("keys")
	b.follow("Next page")
	b.await("web-59", "First page")

	b.press("//app/" + enterKey)
	b.await(strings.TrimPrefix(markupKey, "/app/"), `"\xff\u202ebinary"`)
	b.follow(strings.TrimPrefix(markupKey, "/app/"))
	b.await("The key was created at revision 2.")
	if strings.Contains(b.text(), markupValue) {
		b.t.Error("a value is shown that nobody asked for")
	}
	b.follow("Show value")
	b.await(markupValue)
	b.review("history")
	if b.evaluate("document.title + document.querySelectorAll('main img, main script').length") != "Keys · Tenure0" {
		b.t.Error("a key or a value became markup")
	}
	b.follow("/app/")
	b.await(`"\xff\u202ebinary"`)
	b.follow(`"\xff\u202ebinary"`)
	b.await("Show value")
	b.follow("Show value")
	b.await("6b 38 73 00 01 fe", "binary, 6 B")
	b.review("binary")
	if others := b.evaluate("performance.getEntriesByType('resource').map(r => r.name).filter(name => !name.startsWith(location.origin))"); others != "" {
		b.t.Errorf("the page loaded %s", others)
	}
}

// keptFromOtherSites ends with the page open again.
func keptFromOtherSites(b *browser, link string) {
	base, secret, _ := strings.Cut(link, "#secret=")
	b.open(strings.Replace(link, "127.0.0.1", "rebound.test", 1))
	b.await("only to localhost")

	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "another site") }))
	defer other.Close()
	b.open(other.URL)
	read := fmt.Sprintf("fetch('%sapi/keys', {headers: {Authorization: 'Bearer %s'}}).then(r => r.text(), () => 'refused')", base, secret)
	if got := b.evaluate(read) + b.evaluate("localStorage.length + document.cookie"); got != "refused0" {
		b.t.Errorf("another site got %s", got)
	}

	b.open(base + "#secret=wrong")
	b.await("Open the whole link")
	b.open(link)
	b.await("members up")
}

func TestPageShowsWhatEtcdExposesAndMarksTheRest(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Program: testbed.Etcd(t)})
	populate(t, c)
	link, _ := startUI(t, c)
	b := startBrowser(t)
	b.open(link)
	b.await("1 of 1 member up", "etcd 3.", "checks passed")
	b.review("etcd-overview")
	b.press("2")
	b.await("Not available")
	b.press("3")
	b.await("3 leases", "not recorded", "does not record who holds a lease")
	b.review("etcd-leases")
	b.press("4")
	b.await("/locks/ledger", "holder", "waiter 2", "not recorded")
	b.review("etcd-locks")
	b.press("5")
	b.await("/registry/")
	c.Kill()
	b.await("No member answers.")
	b.press("1")
	b.review("etcd-down")
}
