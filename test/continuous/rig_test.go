// Package continuous_test uses `tenure backup` and `tenure rewind` as an operator would.
package continuous_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"filippo.io/age"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/archive"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var quickMember = []string{"--heartbeat-interval=30", "--election-timeout=300", "--bcrypt-cost=4"}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// must is for calls that have no reason to fail. The panic names the line.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// place is a target, with the flags that reach it.
type place struct {
	target string
	flags  []string
}

func directory(t testing.TB) place { return place{target: filepath.Join(t.TempDir(), "backup")} }

// rig is a cluster and its encrypted backup.
type rig struct {
	place
	t       testing.TB
	ctx     context.Context
	cluster *testbed.Cluster
	client  *clientv3.Client

	recipient, identityFile string
}

func newRig(t testing.TB, options testbed.Options, p place) *rig {
	t.Helper()
	options.Flags = slices.Concat(quickMember, options.Flags)
	return newRigOn(t, testbed.Start(t, options), p)
}

func newRigOn(t testing.TB, cluster *testbed.Cluster, p place) *rig {
	identity := must(age.GenerateX25519Identity())
	return &rig{
		place: p, t: t, ctx: t.Context(), cluster: cluster, client: cluster.Client(),
		recipient:    identity.Recipient().String(),
		identityFile: testbed.WriteFile(t, "backup.key", []byte(identity.String()+"\n")),
	}
}

// onBoth runs a test with a directory as the target, and Tenure and etcd as sources.
func onBoth(t *testing.T, size int, test func(*testing.T, *rig)) {
	t.Parallel()
	for name, program := range map[string]func(testing.TB) string{"tenure": testbed.Tenure, "etcd": testbed.Etcd} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newRig(t, testbed.Options{Program: program(t), Size: size}, directory(t)))
		})
	}
}

// runner is `tenure backup run`.
type runner struct {
	*testbed.Process
	t          testing.TB
	metricsURL string
}

// run starts a runner whose interval is short, unless the flags say otherwise.
func (r *rig) run(flags ...string) *runner {
	address := testbed.Addr(r.t)
	args := slices.Concat(
		[]string{"backup", "run", r.target, "--recipient", r.recipient, "--interval=50ms", "--listen-metrics", address, "--work-dir", r.t.TempDir()},
		r.flags, r.cluster.EtcdctlFlags(r.cluster.Endpoints()...), flags)
	return &runner{Process: testbed.Launch(r.t, testbed.Command(testbed.Tenure(r.t), args...)), t: r.t, metricsURL: "http://" + address + "/metrics"}
}

func (r *runner) metric(name string) (float64, error) {
	response, err := http.Get(r.metricsURL)
	if err != nil {
		return 0, err
	}
	page, err := io.ReadAll(response.Body)
	if err := errors.Join(err, response.Body.Close()); err != nil {
		return 0, err
	}
	for line := range strings.Lines(string(page)) {
		if value, ok := strings.CutPrefix(line, name+" "); ok {
			return strconv.ParseFloat(strings.TrimSpace(value), 64)
		}
	}
	return 0, fmt.Errorf("there is no metric %s", name)
}

func (r *runner) await(name string, least int64) {
	r.t.Helper()
	testbed.Eventually(r.t, fmt.Sprint(name, " to reach ", least), func() error {
		if !r.Running() {
			r.t.Fatalf("the runner ended:\n%s", r.Log())
		}
		value, err := r.metric(name)
		if err == nil && value < float64(least) {
			err = fmt.Errorf("it is %v", value)
		}
		return err
	})
}

// awaitRevision waits until the runner says that a revision can be restored.
func (r *runner) awaitRevision(revision int64) {
	r.t.Helper()
	r.await("tenure_archive_newest_revision", revision)
}

func (r *runner) stop() {
	r.t.Helper()
	if code := r.Stop(); code != 0 {
		r.t.Fatalf("the runner stopped with status %d", code)
	}
}

func (r *rig) put(key, value string, options ...clientv3.OpOption) (revision int64) {
	r.t.Helper()
	// A member that has just been killed may still take a request.
	testbed.Eventually(r.t, "a put", func() error {
		response, err := r.client.Put(testbed.Context(r.t), key, value, options...)
		if err == nil {
			revision = response.Header.Revision
		}
		return err
	})
	return revision
}

func (r *rig) arguments(verb string, flags ...string) []string {
	return slices.Concat([]string{"backup", verb, r.target, "--identity", r.identityFile}, r.flags, flags)
}

// backup runs list, verify or restore, and returns all that it printed.
func (r *rig) backup(verb string, flags ...string) (string, error) {
	r.t.Helper()
	return testbed.Run(r.t, testbed.Tenure(r.t), r.arguments(verb, flags...)...)
}

// decode runs a command that must succeed, and decodes the JSON on its last line.
func decode[T any](t testing.TB, args ...string) (result T) {
	t.Helper()
	out, err := testbed.Run(t, testbed.Tenure(t), append(args, "-w", "json")...)
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	lines := slices.Collect(strings.Lines(out))
	check(t, json.Unmarshal([]byte(lines[len(lines)-1]), &result))
	return result
}

func (r *rig) list() archive.Catalog {
	r.t.Helper()
	return decode[archive.Catalog](r.t, r.arguments("list")...)
}

// verify returns how many hashes matched.
func (r *rig) verify() (hashes int) {
	r.t.Helper()
	for _, base := range decode[archive.Verdict](r.t, r.arguments("verify")...).Bases {
		hashes += base.Hashes
	}
	return hashes
}

// awaitHashes waits until verify finds so many.
func (r *rig) awaitHashes(least int) {
	r.t.Helper()
	testbed.Eventually(r.t, "the source's hashes", func() error {
		if hashes := r.verify(); hashes < least {
			return fmt.Errorf("there are %d", hashes)
		}
		return nil
	})
}

// restore starts a member of Tenure on a data directory from the backup.
func (r *rig) restore(flags ...string) (*testbed.Cluster, archive.Rebuilt) {
	r.t.Helper()
	c := testbed.New(r.t, testbed.Options{Flags: quickMember})
	m := c.Members[0]
	flags = append(flags, "--data-dir", m.DataDir, "--name", m.Name, "--initial-cluster", c.InitialCluster())
	rebuilt := decode[archive.Rebuilt](r.t, r.arguments("restore", flags...)...)
	c.Start()
	return c, rebuilt
}

func atRevision(revision int64) string { return fmt.Sprint("--revision=", revision) }

// portrait describes a cluster's keys and hash at a revision, which zero means the newest.
func portrait(t testing.TB, c *testbed.Cluster, revision int64) string {
	t.Helper()
	ctx := testbed.Context(t)
	m := c.Leader()
	client := m.Client()
	defer func() { _ = client.Close() }()
	keys := must(client.Get(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(revision)))
	if revision == 0 {
		revision = keys.Header.Revision
	}
	hash := must(client.HashKV(ctx, m.ClientURL, revision))
	var text strings.Builder
	fmt.Fprintf(&text, "revision %d, compacted %d, hash %d\n", revision, hash.CompactRevision, hash.Hash)
	for _, kv := range keys.Kvs {
		fmt.Fprintf(&text, "%q=%q %d %d %d %d\n", kv.Key, kv.Value, kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease)
	}
	return text.String()
}

// wantRestored restores a point, and compares it with a portrait.
func (r *rig) wantRestored(want string, flags ...string) {
	r.t.Helper()
	restored, _ := r.restore(flags...)
	defer restored.Kill()
	if got := portrait(r.t, restored, 0); got != want {
		r.t.Errorf("restoring with %q gave\n%.2000s\nand not\n%.2000s", flags, got, want)
	}
}

// wantFailure checks that a command fails, and says each of some things.
func wantFailure(t testing.TB, out string, err error, phrases ...string) {
	t.Helper()
	if err == nil {
		t.Errorf("it succeeded, and did not say %q:\n%s", phrases, out)
	}
	for _, phrase := range phrases {
		if !strings.Contains(out, phrase) {
			t.Errorf("it did not say %q:\n%s", phrase, out)
		}
	}
}
