//go:build clients

package clients

import (
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

const patroniConfig = `
scope: test
name: %[1]s
restapi: {listen: "%[2]s", connect_address: "%[2]s"}
etcd3: {hosts: "%[3]s"}
watchdog: {mode: "off"}
bootstrap:
  dcs: {ttl: 12, loop_wait: 1, retry_timeout: 5}
  initdb: [no-sync, {auth: trust}, {locale: C}]
postgresql:
  listen: "127.0.0.1:%[4]d"
  connect_address: "127.0.0.1:%[4]d"
  bin_dir: %[5]s
  data_dir: %[6]s/data
  pgpass: %[6]s/pgpass
  basebackup: {checkpoint: fast}
  parameters: {unix_socket_directories: %[6]s, fsync: "off", shared_buffers: 16MB}
  authentication:
    superuser: {username: postgres}
    replication: {username: replicator}
`

// database is a PostgreSQL server and the Patroni that runs it.
type database struct {
	t        *testing.T
	patroni  *testbed.Process
	bin, dir string
	port     int
	owner    *syscall.Credential
}

// unprivileged returns the account to run PostgreSQL as, since it refuses root.
func unprivileged(t *testing.T) *syscall.Credential {
	if os.Geteuid() != 0 {
		return nil
	}
	account, err := user.Lookup("postgres")
	check(t, err)
	uid, err := strconv.ParseUint(account.Uid, 10, 32)
	check(t, err)
	gid, err := strconv.ParseUint(account.Gid, 10, 32)
	check(t, err)
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
}

func startDatabase(t *testing.T, name string, store *testbed.Cluster) *database {
	programs, _ := filepath.Glob("/usr/lib/postgresql/*/bin/postgres")
	if len(programs) == 0 {
		t.Fatal("PostgreSQL is not installed: run this test with test/clients/run")
	}
	// Another account cannot enter t.TempDir.
	dir, err := os.MkdirTemp("", "patroni")
	check(t, err)
	d := &database{t: t, bin: filepath.Dir(programs[0]), dir: dir, port: testbed.Port(t), owner: unprivileged(t)}
	if d.owner != nil {
		check(t, os.Chown(dir, int(d.owner.Uid), int(d.owner.Gid)))
	}
	hosts := strings.ReplaceAll(strings.Join(store.Endpoints(), ","), "http://", "")
	config := filepath.Join(dir, "patroni.yml")
	check(t, os.WriteFile(config, fmt.Appendf(nil, patroniConfig, name, testbed.Addr(t), hosts, d.port, d.bin, dir), 0o644))
	d.patroni = testbed.Launch(t, d.command("/usr/bin/patroni", config))
	t.Cleanup(func() {
		d.crash()
		check(t, os.RemoveAll(dir))
	})
	return d
}

func (d *database) command(path string, args ...string) *exec.Cmd {
	cmd := testbed.Command(path, args...)
	cmd.Dir, cmd.SysProcAttr.Credential = d.dir, d.owner
	cmd.Env = []string{"PATH=/usr/bin:/bin", "HOME=" + d.dir}
	return cmd
}

// crash stops both programs without letting Patroni give up its lease.
func (d *database) crash() {
	d.patroni.Kill()
	// This fails if PostgreSQL is not running, which is as good.
	_ = d.command(filepath.Join(d.bin, "pg_ctl"), "stop", "--mode=immediate", "--pgdata=data").Run()
}

// await runs a statement until it succeeds with the given output.
func (d *database) await(statement, want string) {
	d.t.Helper()
	testbed.Eventually(d.t, statement, func() error {
		out, err := d.command(filepath.Join(d.bin, "psql"), "--host=127.0.0.1", fmt.Sprint("--port=", d.port),
			"--username=postgres", "--no-psqlrc", "--no-align", "--tuples-only", "--command="+statement).CombinedOutput()
		if got := strings.TrimSpace(string(out)); err != nil || got != want {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return nil
	})
}

func TestPatroniFailsOverWhenThePrimarysLeaseExpires(t *testing.T) {
	t.Parallel()
	store := testbed.Start(t, testbed.Options{Size: 3})
	ctx, client := testbed.Context(t), store.Client()
	requireLeader := func(want string) {
		t.Helper()
		if leader, err := client.Get(ctx, "/service/test/leader"); err != nil || leader.Count != 1 || string(leader.Kvs[0].Value) != want {
			t.Fatalf("the leader key is %v, %v, want %s", leader, err, want)
		}
	}

	primary := startDatabase(t, "first", store)
	primary.await("create table t as select 'before' as written", "SELECT 1")
	standby := startDatabase(t, "second", store)
	standby.await("select written, pg_is_in_recovery() from t", "before|t")

	// A failover of the store is no reason for one of the database.
	store.Leader().Kill()
	store.Leader()
	primary.await("insert into t values ('during')", "INSERT 0 1")
	standby.await("select count(*), pg_is_in_recovery() from t", "2|t")
	requireLeader("first")

	primary.crash()
	standby.await("insert into t values ('after')", "INSERT 0 1")
	standby.await("select count(*), pg_is_in_recovery() from t", "3|f")
	requireLeader("second")
}
