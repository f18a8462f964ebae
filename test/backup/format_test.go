package backup_test

import (
	"archive/zip"
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/wire"
)

var writeFixture = flag.Bool("write-fixture", false, "add a data directory of the current format to testdata, if it has none")

// If this fails, a change has made existing members' data unreadable. Do not
// replace the fixture: raise wire.NewestFormat, keep reading the old one, and add a
// fixture for the new with
//
//	go test ./test/backup -run EveryFormat -write-fixture
func TestADataDirectoryOfEveryFormatOpensWhole(t *testing.T) {
	t.Parallel()
	for format := wire.Format1; format <= wire.NewestFormat; format++ {
		stem := fmt.Sprint("testdata/format", format)
		if _, err := os.Stat(stem + ".zip"); err != nil && *writeFixture && format == wire.NewestFormat {
			makeFixture(t, stem)
		}
		c := lay(t, testbed.Tenure(t), 1)
		archive, err := zip.OpenReader(stem + ".zip")
		check(t, err)
		check(t, errors.Join(os.CopyFS(c.Members[0].DataDir, archive), archive.Close()))
		want, err := os.ReadFile(stem + ".txt")
		check(t, err)

		c.Start()
		portrait(strings.Split(strings.TrimSpace(string(want)), "\n")).wantIn(t, c)
		put(t, c.Client(), "k", "v")
	}
}

// makeFixture archives a member that was killed with part of its data in its
// state and part only in its log, along with its portrait.
func makeFixture(t *testing.T, stem string) {
	t.Helper()
	c := start(t, testbed.Tenure(t), 1)
	m := c.Members[0]
	populate(t, c)
	ctx, client := testbed.Context(t), c.Client()
	timed := metadata.AppendToOutgoingContext(ctx, "tenure-ttl", "9000.5")
	check(t, done(client.Put(timed, "/timed/stored", "v")))
	m.Stop()
	m.Start()
	lease, err := client.Grant(ctx, 9000)
	check(t, err)
	put(t, client, "/logged", "v", clientv3.WithLease(lease.ID))
	check(t, errors.Join(
		done(client.Put(timed, "/timed/logged", "v")),
		done(client.Delete(ctx, "/app/4")),
		done(client.Txn(ctx).Then(clientv3.OpPut("/a", "logged")).Commit()),
		done(client.RoleAdd(ctx, "logged")),
	))
	want := portray(t, c, m)
	m.Kill()

	var file bytes.Buffer
	archive := zip.NewWriter(&file)
	check(t, errors.Join(archive.AddFS(os.DirFS(m.DataDir)), archive.Close(), os.MkdirAll("testdata", 0o750)))
	check(t, os.WriteFile(stem+".zip", file.Bytes(), 0o600))
	check(t, os.WriteFile(stem+".txt", []byte(strings.Join(want, "\n")+"\n"), 0o600))
}
