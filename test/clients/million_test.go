//go:build clients

package clients

import (
	"flag"
	"fmt"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var million = flag.Bool("million", false, "browse a million keys with `tenure ui`")

func TestPageBrowsesAMillionKeys(t *testing.T) {
	if !*million {
		t.Skip("needs -million")
	}
	const keys, batch = 1_000_000, 10_000
	c := testbed.Start(t, testbed.Options{Size: 1, Flags: []string{fmt.Sprint("--max-txn-ops=", batch)}})
	client := c.Client()
	for first := 0; first < keys; first += batch {
		puts := make([]clientv3.Op, batch)
		for i := range puts {
			puts[i] = clientv3.OpPut(fmt.Sprintf("/registry/pods/web-%06d", first+i), "running")
		}
		_, err := client.Txn(t.Context()).Then(puts...).Commit()
		check(t, err)
	}
	link, _ := startUI(t, c)
	b := startBrowser(t)
	b.open(link)
	b.await("1,000,000", "/registry/pods/", "checks passed")
	b.review("million-overview")
	b.press("5")
	b.await("1,000,000 keys at revision")
	b.follow("/registry/")
	b.await("pods/")
	b.follow("pods/")
	b.await("web-000049", "Next page")
	b.review("million-keys")
	b.press("//registry/pods/web-99999" + enterKey)
	b.await("10 keys", "web-999999")
}
