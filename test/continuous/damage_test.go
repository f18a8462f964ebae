package continuous_test

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"filippo.io/age"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/archive"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var writeFixture = flag.Bool("write-fixture", false, "write the backup in testdata, if it is missing")

// In the fixture, each revision from 2 to fixtureRevision adds a key. It has two
// bases, the second at secondBase, and its first two segments are packed.
const (
	fixture         = "testdata/format1"
	fixtureKey      = "testdata/format1.key"
	secondBase      = 5
	fixtureRevision = 9
)

func makeFixture(t *testing.T) {
	r := newRig(t, testbed.Options{}, directory(t))
	lease := must(r.client.Grant(r.ctx, 600)).ID
	backup := r.run("--interval=300ms")
	backup.awaitRevision(1)
	for revision := 2; revision <= fixtureRevision; revision++ {
		backup.awaitRevision(r.put(fmt.Sprint("key", revision), "value", clientv3.WithLease(lease)))
		if revision == secondBase {
			r.awaitHashes(1)
			must(r.client.Compact(r.ctx, 3))
			must(r.client.RoleAdd(r.ctx, "reader"))
			r.awaitBases(2)
		}
	}
	r.awaitHashes(2)
	backup.stop()
	segments := must(filepath.Glob(r.target + "/segments/*"))
	pack := slices.Concat(must(os.ReadFile(segments[0])), must(os.ReadFile(segments[1])))
	check(t, os.WriteFile(segments[0]+"-"+filepath.Base(segments[1]), pack, 0o600))
	check(t, os.Remove(segments[0]))
	check(t, os.Remove(segments[1]))
	check(t, os.RemoveAll(r.target+"/verified"))
	check(t, os.CopyFS(fixture, os.DirFS(r.target)))
	check(t, os.WriteFile(fixtureKey, append([]byte("# This key protects nothing but the fixture.\n"), must(os.ReadFile(r.identityFile))...), 0o644))
}

// copyFixture returns a rig that has no cluster.
func copyFixture(t *testing.T) *rig {
	r := &rig{place: directory(t), t: t, identityFile: must(filepath.Abs(fixtureKey))}
	check(t, os.CopyFS(r.target, os.DirFS(fixture)))
	return r
}

func TestTheFirstFormatStillRestores(t *testing.T) {
	if *writeFixture {
		makeFixture(t)
	}
	r := copyFixture(t)
	if hashes := r.verify(); hashes < 2 {
		t.Errorf("%d hashes match", hashes)
	}
	restored, rebuilt := r.restore()
	client := restored.Client()
	keys := must(client.Get(t.Context(), "key", clientv3.WithPrefix()))
	if keys.Count != fixtureRevision-1 || rebuilt.Revision != fixtureRevision || rebuilt.Compacted != 3 ||
		leasesOf(t, client)[clientv3.LeaseID(keys.Kvs[0].Lease)] != 600 || len(must(client.RoleList(t.Context())).Roles) != 1 {
		t.Errorf("it restored %+v, with the keys %v", rebuilt, keys.Kvs)
	}
}

// segmentWith returns the path of the first segment that reaches a revision.
func (r *rig) segmentWith(revision int) string {
	for _, path := range must(filepath.Glob(r.target + "/segments/*")) {
		if bytes.Contains(must(os.ReadFile(path)), fmt.Appendf(nil, `"revision":%d,"digest"`, revision)) {
			return path
		}
	}
	panic("no segment has the revision")
}

func edit(path string, change func([]byte) []byte) error {
	return os.WriteFile(path, change(must(os.ReadFile(path))), 0o600)
}

func flipABit(path string) error {
	return edit(path, func(data []byte) []byte {
		data[len(data)-40] ^= 1
		return data
	})
}

// tryRestore checks that a restore leaves a whole file or nothing.
func (r *rig) tryRestore(flags ...string) (string, error) {
	r.t.Helper()
	dir := r.t.TempDir()
	out, err := r.backup("restore", append(flags, "--output", filepath.Join(dir, "out.db"))...)
	if left := must(os.ReadDir(dir)); (err != nil && len(left) > 0) || (err == nil && len(left) != 1) {
		r.t.Errorf("after %v, the directory holds %v", err, left)
	}
	return out, err
}

var nearestPoint = regexp.MustCompile(`nearest good point is revision (\d+) \((.*)\)`)

func TestDamageIsReportedWithTheNearestGoodPoint(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		damage  func(*rig) error
		phrase  string
		nearest int
	}{
		"missing": {func(r *rig) error { return os.Remove(r.segmentWith(8)) }, "is missing", 7},
		"changed": {func(r *rig) error { return flipABit(r.segmentWith(8)) }, "fails its checksum", 7},
		"cut":     {func(r *rig) error { return os.Truncate(r.segmentWith(8), 100) }, "cut short", 7},
		"longer": {func(r *rig) error {
			return edit(r.segmentWith(8), func(data []byte) []byte { return append(data, '\n') })
		}, "extra bytes", 7},
		"empty": {func(r *rig) error { return os.Truncate(r.segmentWith(8), 0) }, "not a record", 7},
		"swapped": {func(r *rig) error {
			later := r.segmentWith(8)
			earlier := r.segmentWith(7)
			content := must(os.ReadFile(earlier))
			check(t, os.Rename(later, earlier))
			return os.WriteFile(later, content, 0o600)
		}, "in place of", 6},
		"the last is changed": {func(r *rig) error {
			return flipABit(slices.Max(must(filepath.Glob(r.target + "/segments/*"))))
		}, "fails its checksum", fixtureRevision},
	} {
		t.Run(name, func(t *testing.T) {
			r := copyFixture(t)
			check(t, c.damage(r))
			out, err := r.backup("verify")
			wantFailure(t, out, err, c.phrase)
			out, err = r.tryRestore()
			wantFailure(t, out, err, c.phrase)
			nearest := nearestPoint.FindStringSubmatch(out)
			if nearest == nil || nearest[1] != strconv.Itoa(c.nearest) {
				t.Fatalf("it did not name revision %d: %s", c.nearest, out)
			}
			for _, goal := range []string{"--revision=" + nearest[1], "--time=" + nearest[2]} {
				if out, err := r.tryRestore(goal); err != nil || !strings.Contains(out, fmt.Sprintf("with %d keys", c.nearest-1)) {
					t.Errorf("%s gave %v: %s", goal, err, out)
				}
			}
		})
	}
}

func TestADamagedBaseIsPassedOverForAnEarlierOne(t *testing.T) {
	t.Parallel()
	r := copyFixture(t)
	parts := must(filepath.Glob(r.target + "/parts/*"))
	check(t, flipABit(parts[1]))
	if out, err := r.tryRestore(); err != nil || !strings.Contains(out, "an earlier base was used") || !strings.Contains(out, "with 8 keys") {
		t.Errorf("%v: %s", err, out)
	}
	out, err := r.backup("verify")
	wantFailure(t, out, err, "good: ", "BAD: ", filepath.Base(parts[1]))
	check(t, os.Remove(parts[0]))
	out, err = r.tryRestore()
	wantFailure(t, out, err, "fails its checksum", "no good point")
}

func TestARestoreThatCannotBeDoneSaysWhyAndLeavesNothing(t *testing.T) {
	t.Parallel()
	r := copyFixture(t)
	span := r.list().Spans[0]
	for flag, phrases := range map[string][]string{
		"--revision=10":               {"after its newest", span.To.String()},
		"--time=0s":                   {"after its newest", span.To.String()},
		"--time=2001-02-03T04:05:06Z": {"before its oldest", span.From.String()},
		"--time=2001-02-03 04:05":     {"RFC 3339 with a zone"},
		"--time=":                     {"RFC 3339"},
		"--revision=0":                {"at least 1"},
		"--timeline=2":                {"no timeline 2"},
		"--identity=AGE-SECRET-KEY-1": {"not a private key"},
		"--data-dir=d":                {"cannot go with --output"},
		"--work-dir=missing":          {"--work-dir", "no such file"},
	} {
		out, err := r.tryRestore(flag)
		wantFailure(t, out, err, phrases...)
	}
	existing := testbed.WriteFile(t, "existing", []byte("kept"))
	out, err := r.backup("restore", "--output", existing)
	wantFailure(t, out, err, "exists")
	out, err = r.backup("restore", "--data-dir", filepath.Dir(existing))
	wantFailure(t, out, err, "not empty")

	// Notepad's way of saving a key changes nothing.
	key := must(os.ReadFile(r.identityFile))
	r.identityFile = testbed.WriteFile(t, "key", append([]byte("\ufeff"), bytes.ReplaceAll(key, []byte("\n"), []byte(" \r\n"))...))
	if rebuilt := decode[archive.Rebuilt](t, r.arguments("restore", "--output", existing+".db")...); rebuilt.Revision != fixtureRevision {
		t.Errorf("it restored %+v", rebuilt)
	}
	r.identityFile = testbed.WriteFile(t, "key", []byte(must(age.GenerateX25519Identity()).String()))
	out, err = r.tryRestore()
	wantFailure(t, out, err, "encrypted for another key")
	out, err = testbed.Run(t, testbed.Tenure(t), "backup", "verify", r.target)
	wantFailure(t, out, err, "--identity")
}

func TestARunnerRefusesBadSettingsAtOnce(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	private := must(age.GenerateX25519Identity()).String()
	const secret = "the-secret-itself"
	empty := testbed.WriteFile(t, "empty", []byte("\n"))
	for phrase, args := range map[string][]string{
		"neither a directory":       {"gs://bucket/prefix"},
		"cannot write to":           {empty},
		"age public key":            {dir, "--recipient", private},
		"must hold age public":      {dir, "--recipients-file", empty},
		"not a private key":         {dir, "--recipients-file", private},
		"must not hold credentials": {"s3://name:" + private + "@bucket/prefix"},
		"--s3-secret-key-file":      {"s3://bucket", "--s3-secret-key-file", secret},
		"in the clear":              {copyFixture(t).target},
		"--retention":               {dir, "--retention=a week"},
		"--spool-bytes":             {dir, "--spool-bytes=0"},
		"--interval":                {dir, "--interval=0"},
		"needs credentials":         {"s3://bucket", "--s3-access-key-file", empty},
	} {
		out, err := testbed.Run(t, testbed.Tenure(t),
			slices.Concat([]string{"backup", "run", "--endpoints", testbed.URL(t), "--s3-endpoint", testbed.URL(t)}, args)...)
		wantFailure(t, out, err, phrase)
		if strings.Contains(out, private) || strings.Contains(out, secret) {
			t.Errorf("it printed a private key: %s", out)
		}
	}
}
