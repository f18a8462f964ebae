package serving_test

import (
	"io"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// wantThrottled checks that a warning was logged, but at most so often a second.
func wantThrottled(t *testing.T, m *testbed.Member, warning string, perSecond int, began time.Time) {
	t.Helper()
	logged := strings.Count(m.Log(), warning)
	if took := time.Since(began); logged == 0 || logged > perSecond+int(took.Seconds()*float64(perSecond)) {
		t.Errorf("%q was logged %d times in %v", warning, logged, took)
	}
}

func TestClientsCannotFloodTheLog(t *testing.T) {
	t.Parallel()
	began := time.Now()
	m := startOne(t, "--warning-unary-request-duration=1ns")
	client := m.Client()
	const times = 300
	for range times {
		must(client.Get(testbed.Context(t), "k"))
		conn := dialRaw(t, m.ClientURL)
		must(io.WriteString(conn, "\x16\x03\x01\x00")) // The opening of TLS.
		_, _ = io.Copy(io.Discard, conn)
	}
	if refused := m.Metric("tenure_connections_refused_total"); refused != times {
		t.Errorf("%v refusals were counted", refused)
	}
	wantThrottled(t, m, "rejected connection on client endpoint", 1, began)
	wantThrottled(t, m, "request took too long", 10, began)
}

func TestLoginsCannotOutgrowTheTokenCache(t *testing.T) {
	t.Parallel()
	m := startOne(t, "--bcrypt-cost=4")
	ctx, client := testbed.Context(t), m.Client()
	// A token carries its user's name, so a long name fills the cache quickly.
	user := strings.Repeat("u", 30<<10)
	must(client.UserAdd(ctx, "root", "secret"))
	must(client.UserGrantRole(ctx, "root", "root"))
	must(client.UserAdd(ctx, user, "secret"))
	must(client.AuthEnable(ctx))
	for range 400 {
		token := must(client.Authenticate(ctx, user, "secret")).Token
		must(client.UserGet(metadata.AppendToOutgoingContext(ctx, "token", token), user))
	}
	held, dropped := m.Metric("tenure_auth_token_cache_bytes"), m.Metric("tenure_auth_token_cache_evictions_total")
	if held > 16<<20 || dropped == 0 {
		t.Errorf("the cache holds %v bytes, and has dropped %v tokens", held, dropped)
	}
}
