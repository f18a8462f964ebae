package tools

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/tools/inspect"
)

var million = flag.Bool("million", false, "time the page's requests and `tenure locks` on a store of a million keys")

// page is a running `tenure ui`, asked as its page asks it. test/clients has the browser.
type page struct {
	*testbed.Process
	t            *testing.T
	base, secret string
}

func startUI(t *testing.T, flags ...string) *page {
	p := &page{t: t, Process: launch(t, nil, slices.Concat([]string{"ui"}, flags, []string{"--dial-timeout=30s", "--command-timeout=60s"})...)}
	p.WaitLog("#secret=")
	link := regexp.MustCompile(`(http://\S+)#secret=(\w+)\n`).FindStringSubmatch(p.Log())
	p.base = link[1]
	p.secret = link[2]
	return p
}

func (p *page) request(method, path string, edit func(*http.Request)) (int, http.Header, string) {
	r := must(http.NewRequestWithContext(p.t.Context(), method, p.base+path, nil))(p.t)
	r.Header.Set("Authorization", "Bearer "+p.secret)
	edit(r)
	response := must(http.DefaultClient.Do(r))(p.t)
	defer response.Body.Close()
	return response.StatusCode, response.Header, string(must(io.ReadAll(response.Body))(p.t))
}

func (p *page) get(path string) (int, string) {
	code, _, body := p.request(http.MethodGet, "api/"+path, func(*http.Request) {})
	return code, body
}

func (p *page) decode(path string, into any) {
	p.t.Helper()
	code, body := p.get(path)
	if err := json.Unmarshal([]byte(body), into); err != nil || code != http.StatusOK {
		p.t.Fatalf("%s gave %d: %s", path, code, body)
	}
}

// browse returns every row under a prefix, as its name and the keys inside it.
func (p *page) browse(prefix string) (rows []string) {
	for from := ""; ; {
		var keys struct {
			Next string
			Rows []struct {
				Name string
				Keys int
			}
		}
		p.decode("keys?"+url.Values{"prefix": {prefix}, "from": {from}}.Encode(), &keys)
		for _, row := range keys.Rows {
			rows = append(rows, fmt.Sprint(row.Name, " ", row.Keys))
		}
		if keys.Next == "" {
			return rows
		}
		from = keys.Next
	}
}

func putAll(t *testing.T, client *clientv3.Client, keys []string, options ...clientv3.OpOption) {
	for batch := range slices.Chunk(keys, 128) {
		var puts []clientv3.Op
		for _, key := range batch {
			puts = append(puts, clientv3.OpPut(key, "top-secret", options...))
		}
		must(client.Txn(t.Context()).Then(puts...).Commit())(t)
	}
}

func numbered(format string, count int) (texts []string) {
	for i := range count {
		texts = append(texts, fmt.Sprintf(format, i))
	}
	return texts
}

func TestUITellsOnlyWhoeverHasItsLinkAndOnlyReads(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{})
	putAll(t, c.Client(), []string{"/private"})
	p := startUI(t, c.EtcdctlFlags(c.Endpoints()...)...)
	if !strings.HasPrefix(p.base, "http://127.0.0.1:") {
		t.Errorf("it serves at %s", p.base)
	}
	for name, try := range map[string]struct {
		method string
		edit   func(*http.Request)
		want   int
	}{
		"the page itself":       {http.MethodGet, func(*http.Request) {}, http.StatusOK},
		"a tunnel":              {http.MethodGet, func(r *http.Request) { r.Host = "localhost:8080" }, http.StatusOK},
		"no secret":             {http.MethodGet, func(r *http.Request) { r.Header.Del("Authorization") }, http.StatusUnauthorized},
		"another secret":        {http.MethodGet, func(r *http.Request) { r.Header.Set("Authorization", "Bearer "+p.secret[1:]) }, http.StatusUnauthorized},
		"another site's name":   {http.MethodGet, func(r *http.Request) { r.Host = "127.0.0.1.example.com" }, http.StatusForbidden},
		"a browser's preflight": {http.MethodOptions, func(r *http.Request) { r.Header.Set("Origin", "http://example.com") }, http.StatusMethodNotAllowed},
		"a write":               {http.MethodPost, func(*http.Request) {}, http.StatusMethodNotAllowed},
	} {
		code, header, body := p.request(try.method, "api/keys", try.edit)
		if code != try.want || strings.Contains(body, "/private") != (code == http.StatusOK) || header.Get("Access-Control-Allow-Origin") != "" {
			t.Errorf("%s: got %d, want %d: %s", name, code, try.want, body)
		}
	}
	_, header, index := p.request(http.MethodGet, "", func(*http.Request) {})
	if strings.Contains(index, p.secret) || !strings.Contains(header.Get("Content-Security-Policy"), "default-src 'none'") {
		t.Errorf("the page comes with %v: %s", header, index)
	}
	for _, path := range []string{"overview", "activity?sort=load", "leases", "leases?ended", "locks", "keys", "history?key=/private"} {
		if code, body := p.get(path); code != http.StatusOK || strings.Contains(body, "top-secret") {
			t.Errorf("%s gave %d: %s", path, code, body)
		}
	}
	for _, path := range []string{"keys?revision=x", "keys?from=!", `keys?prefix="`, "history", "lease?id=xyz", "activity?sort=x"} {
		if code, body := p.get(path); code != http.StatusBadRequest {
			t.Errorf("%s gave %d: %s", path, code, body)
		}
	}
	if revision := c.Members[0].Status().Header.Revision; revision != 2 || p.Stop() != 0 {
		t.Errorf("the revision is %d, and it printed %s", revision, p.Log())
	}
	for _, address := range []string{"0.0.0.0:0", ":0", "[::]:0"} {
		if refused := launch(t, nil, "ui", "--listen", address, "--endpoints", c.Endpoints()[0]); refused.Wait() != 2 || !strings.Contains(refused.Log(), "only on loopback") {
			t.Errorf("--listen %s: %s", address, refused.Log())
		}
	}
}

func TestUIHasOnlyTheOperatorsRights(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Flags: []string{"--bcrypt-cost=4"}})
	ctx, client := testbed.Context(t), c.Client()
	putAll(t, client, []string{"/private"})
	must(client.UserAdd(ctx, "root", "hunter2"))(t)
	must(client.UserAdd(ctx, "guest", "hunter2"))(t)
	must(client.UserGrantRole(ctx, "root", "root"))(t)
	must(client.AuthEnable(ctx))(t)
	for user, want := range map[string]int{"root": http.StatusOK, "guest": http.StatusBadGateway} {
		c.Username, c.Password = user, "hunter2"
		p := startUI(t, c.EtcdctlFlags(c.Endpoints()...)...)
		for _, path := range []string{"activity?sort=load", "leases", "locks", "keys", "value?key=/private"} {
			if code, body := p.get(path); code != want || (want != http.StatusOK && !strings.Contains(body, "permission denied")) {
				t.Errorf("as %s, %s gave %d: %s", user, path, code, body)
			}
		}
	}
}

func TestUIKeepsItsDoctorWhenTheOnlyMemberThatItWasGivenIsDown(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	given := c.Members[0]
	p := startUI(t, c.EtcdctlFlags(given.ClientURL)...)
	says := func(path string, texts ...string) {
		t.Helper()
		testbed.Eventually(t, path, func() error {
			_, body := p.get(path)
			if slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(body, text) }) {
				return errors.New(body)
			}
			return nil
		})
	}
	says("overview", `"leader":true`)
	given.Kill()
	says("doctor?again", `"name":"members","verdict":"finding"`, given.ClientURL+": dial tcp", `"name":"alarms","verdict":"ok"`)
}

// A learner takes no password, so its connection cannot log in again by itself.
func TestUIStillSeesALearnerAfterItsTokenHasLapsed(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 1, Flags: []string{"--bcrypt-cost=4"}})
	ctx, client := testbed.Context(t), c.Client()
	learner := c.NewMember()
	must(client.MemberAddAsLearner(ctx, []string{learner.PeerURL}))(t)
	must(client.UserAdd(ctx, "root", "hunter2"))(t)
	must(client.UserGrantRole(ctx, "root", "root"))(t)
	must(client.AuthEnable(ctx))(t)
	c.Username, c.Password = "root", "hunter2"
	learner.Launch()
	p := startUI(t, c.EtcdctlFlags(c.Members[0].ClientURL)...)
	seen := func() error {
		if _, body := p.get("overview"); !strings.Contains(body, `"learner":true`) || strings.Contains(body, `"down"`) {
			return errors.New(body)
		}
		return nil
	}
	testbed.Eventually(t, "the page sees the learner", seen)

	// Setting a password ends the user's tokens.
	must(testbed.Connect(t, c.ClientConfig(c.Members[0].ClientURL)).UserChangePassword(ctx, "root", "hunter2"))(t)
	time.Sleep(2 * time.Second) // One look serves for a second.
	testbed.Eventually(t, "the page sees the learner again", seen)
}

func TestUIPagesThroughKeysAndHistoryOnBothServers(t *testing.T) {
	t.Parallel()
	for _, program := range []string{testbed.Tenure(t), testbed.Etcd(t)} {
		c := testbed.Start(t, testbed.Options{Program: program})
		ctx, client := testbed.Context(t), c.Client()
		putAll(t, client, slices.Concat(numbered("/a/big/%03d", 450), numbered("/a/k%03d", 120), []string{"/a/", "/a/z/1", "/a/z/2", "/a/\xff", "\x00", "plain"}))
		p := startUI(t, c.EtcdctlFlags(c.Endpoints()...)...)
		for prefix, want := range map[string][]string{
			"":          {`"\x00" 0`, "/a/ 574", "plain 0"},
			"/a/":       slices.Concat([]string{"/a/ 0", "big/ 450"}, numbered("k%03d 0", 120), []string{"z/ 2", `"\xff" 0`}),
			"/a/k11":    numbered("k11%d 0", 10),
			`"/a/\xff"`: {`"\xff" 0`},
		} {
			if got := p.browse(prefix); !slices.Equal(got, want) {
				t.Errorf("under %q: %q", prefix, got)
			}
		}

		var revisions []int64
		for i := range 30 {
			revisions = append(revisions, must(client.Put(ctx, "h", fmt.Sprint("v", i, "\x00")))(t).Header.Revision)
			must(client.Put(ctx, "other", ""))(t)
		}
		must(client.Compact(ctx, revisions[5]+1))(t)
		var newer, older struct {
			Versions []struct {
				Version int
				ReadAt  int `json:"read_at"`
			}
			Older     int
			Compacted bool
		}
		p.decode("history?key=h", &newer)
		p.decode(fmt.Sprint("history?key=h&revision=", newer.Older), &older)
		all := append(newer.Versions, older.Versions...)
		if len(all) != 25 || all[0].Version != 30 || all[24].Version != 6 || newer.Compacted || !older.Compacted {
			t.Fatalf("the history is %+v and %+v", newer, older)
		}
		if _, body := p.get(fmt.Sprint("value?key=h&revision=", all[24].ReadAt)); !strings.Contains(body, "76 35 00") {
			t.Errorf("the oldest value is %s", body)
		}
	}
}

func TestAMillionKeys(t *testing.T) {
	if !*million {
		t.Skip("needs -million")
	}
	c := testbed.Start(t, testbed.Options{})
	client := c.Client()
	held := must(client.Grant(t.Context(), 3600))(t).ID
	putAll(t, client, numbered("/registry/pods/%07d", 1_000_000), clientv3.WithLease(held))
	putAll(t, client, numbered(fmt.Sprintf("/locks/%%d/%x", held), 1000), clientv3.WithLease(held))
	p := startUI(t, c.EtcdctlFlags(c.Endpoints()...)...)
	timed := func(what string, succeeds func() bool) {
		began := time.Now()
		if !succeeds() {
			t.Errorf("%s failed", what)
		}
		t.Logf("%8v  %s", time.Since(began).Round(100*time.Microsecond), what)
	}
	for _, path := range []string{
		"overview", "keys", "keys?prefix=/registry/pods/", "keys?prefix=/registry/pods/09", "keys?prefix=/registry/pods/&revision=7000",
		"history?key=/registry/pods/0500000", "leases", "lease?id=" + hexID(held), "locks", "doctor",
	} {
		timed(path, func() bool {
			code, _ := p.get(path)
			return code == http.StatusOK
		})
	}
	timed("tenure locks", func() bool { return len(askJSON[inspect.LockList](t, c, c.Members[0], "locks").Locks) == 1000 })
	must(client.Revoke(t.Context(), held))(t)
	timed("tenure lease inspect, once it has ended", func() bool {
		l := askJSON[inspect.LeaseReport](t, c, c.Members[0], "lease", "inspect", hexID(held)).Lease
		return l.KeyCount == 1_001_000 && len(l.Keys) == 100
	})
}
