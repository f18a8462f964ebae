// Package activity tests `tenure top` and the audit log as an operator uses them
// in an incident.
package activity

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

const (
	password = "hunter2"
	value    = "top-secret"
)

func must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}

// enableAuth adds root, and alice, who may read and write under /app/.
func enableAuth(t *testing.T, c *testbed.Cluster) {
	ctx := testbed.Context(t)
	client := c.Client()
	for _, name := range []string{"root", "alice"} {
		must(client.UserAdd(ctx, name, password))
		must(client.RoleAdd(ctx, name))
		must(client.UserGrantRole(ctx, name, name))
	}
	must(client.RoleGrantPermission(ctx, "alice", "/app/", "/app0", clientv3.PermissionType(clientv3.PermReadWrite)))
	must(client.AuthEnable(ctx))
	c.Username = "root"
	c.Password = password
}

// program returns a client of one member that calls itself by an agent's name.
// An empty user does not log in.
func program(t *testing.T, c *testbed.Cluster, m *testbed.Member, user, agent string) *clientv3.Client {
	config := c.ClientConfig(m.ClientURL)
	config.Username = user
	config.DialOptions = append(config.DialOptions, grpc.WithUserAgent(agent))
	return testbed.Connect(t, config)
}

// launch starts one of tenure's commands against one member.
func launch(t *testing.T, c *testbed.Cluster, m *testbed.Member, command string, flags ...string) *testbed.Process {
	args := slices.Concat([]string{command}, c.EtcdctlFlags(m.ClientURL), flags)
	return testbed.Launch(t, testbed.Command(testbed.Tenure(t), args...))
}

// tenure runs such a command, and returns its output and exit status.
func tenure(t *testing.T, c *testbed.Cluster, m *testbed.Member, command string, flags ...string) (string, int) {
	p := launch(t, c, m, command, flags...)
	exit := p.Wait()
	return p.Log(), exit
}

// startAudited starts a cluster in which each member has an audit log.
func startAudited(t *testing.T, options testbed.Options) *testbed.Cluster {
	options.Flags = append(options.Flags, "--bcrypt-cost=4")
	c := testbed.New(t, options)
	for _, m := range c.Members {
		m.Flags = append(m.Flags, "--audit-log="+auditPath(m))
	}
	c.Start()
	return c
}

func auditPath(m *testbed.Member) string {
	return filepath.Join(filepath.Dir(m.DataDir), m.Name+"-audit.log")
}

// line is some or all of the fields of a line of the audit log.
type line map[string]any

func (l line) has(fields line) bool {
	for name, want := range fields {
		if fmt.Sprint(l[name]) != fmt.Sprint(want) {
			return false
		}
	}
	return true
}

// matching returns the whole lines of a log that have the given fields.
func matching(log []byte, fields line) (found []line) {
	for text := range bytes.Lines(log[:bytes.LastIndexByte(log, '\n')+1]) {
		var l line
		if err := json.Unmarshal(text, &l); err != nil {
			panic(fmt.Sprintf("%v: %s", err, text))
		}
		if l.has(fields) {
			found = append(found, l)
		}
	}
	return found
}

// awaitLine returns the one line of a member's audit log that has the given fields.
func awaitLine(t *testing.T, m *testbed.Member, fields line) line {
	t.Helper()
	var found []line
	testbed.Eventually(t, fmt.Sprint("the line ", fields), func() error {
		log := must(os.ReadFile(auditPath(m)))
		found = matching(log, fields)
		if len(found) == 0 {
			return fmt.Errorf("the log has only:\n%s", log)
		}
		return nil
	})
	if len(found) > 1 {
		t.Errorf("%d lines have %v: %v", len(found), fields, found)
	}
	return found[0]
}
