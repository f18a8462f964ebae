package installers

import (
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func respelled(url, host string) string { return strings.Replace(url, "127.0.0.1", host, 1) }

func TestMembersFindThemselvesUnderAnySpelling(t *testing.T) {
	t.Parallel()
	c := testbed.New(t, testbed.Options{})
	founder := c.Members[0]
	founder.Flags = []string{"--initial-cluster=m0=" + respelled(founder.PeerURL, "localhost")}
	founder.Start()
	put(t, founder, "k", "v")

	// Each is added under a spelling that none of its own settings has.
	for _, host := range []string{"[0:0:0:0:0:ffff:7f00:0001]", "localhost"} {
		m := c.NewMember()
		addMember(t, founder, m.Name, respelled(m.PeerURL, host))
		m.Start()
		wantValue(t, m, "k", "v")
	}
	printed, _ := founder.Etcdctl("member", "add", "again", "--learner", "--peer-urls="+c.Members[1].PeerURL)
	if !strings.Contains(printed, "Peer URLs already exists") {
		t.Errorf("adding one address twice gave: %s", printed)
	}
}

func TestListWithAnUnstartedMemberServesToJoin(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Flags: []string{"--max-learners=2"}})
	first := c.Members[0]
	addMember(t, first, "never", testbed.URL(t), "--learner")
	late := c.NewMember()
	printed := addMember(t, first, late.Name, late.PeerURL, "--learner")
	if all := strings.Join(printed, " "); !strings.Contains(all, ",=http") && !strings.Contains(all, "==http") {
		t.Fatalf("etcdctl names every member: %s", all)
	}
	launch(t, late, []string{"--data-dir=" + late.DataDir, "--listen-peer-urls=" + late.PeerURL, "--listen-client-urls=" + late.ClientURL}, printed)
	late.WaitReady()
}

func TestCertificateFilesThatNoURLNeedsMayBeMissing(t *testing.T) {
	t.Parallel()
	var flags []string
	for _, name := range []string{"cert-file", "key-file", "trusted-ca-file", "peer-cert-file", "peer-key-file", "peer-trusted-ca-file"} {
		flags = append(flags, "--"+name+"=/absent/"+name)
	}
	c := testbed.Start(t, testbed.Options{Size: 2, Flags: flags})
	c.Members[0].WaitLog("ignoring TLS settings that no URL needs")
}

func TestPeerPortListsTheMembersAsEtcdsDoes(t *testing.T) {
	t.Parallel()
	type member struct {
		ID                   uint64
		Name                 string
		PeerURLs, ClientURLs []string
	}
	for name, options := range map[string]testbed.Options{"etcd": {Program: testbed.Etcd(t)}, "clear text": {}, "TLS": {TLS: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := testbed.Start(t, options)
			m := c.Members[0]
			web := c.HTTP()
			web.Transport.(*http.Transport).ForceAttemptHTTP2 = true // as curl does
			fetch := func(method, path string) (int, []byte) {
				request, err := http.NewRequest(method, m.PeerURL+path, nil)
				check(t, err)
				response, err := web.Do(request)
				check(t, err)
				defer func() { _ = response.Body.Close() }()
				body, err := io.ReadAll(response.Body)
				check(t, err)
				return response.StatusCode, body
			}

			var got []member
			_, body := fetch("GET", "/members")
			check(t, json.Unmarshal(body, &got))
			if len(got) != 1 || got[0].ID != m.ID() || got[0].Name != m.Name ||
				!slices.Equal(got[0].PeerURLs, []string{m.PeerURL}) || !slices.Equal(got[0].ClientURLs, []string{m.ClientURL}) {
				t.Errorf("/members is %s", body)
			}
			if _, body := fetch("GET", "/version"); !strings.Contains(string(body), `"etcdserver":"3.7.`) {
				t.Errorf("/version is %s", body)
			}
			if code, _ := fetch("DELETE", "/members"); code != http.StatusMethodNotAllowed {
				t.Errorf("DELETE got %d", code)
			}
		})
	}
}
