package access_test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func tokenKinds(t *testing.T) map[string]string {
	return map[string]string{
		"simple": "--auth-token=simple",
		"jwt":    "--auth-token=jwt,sign-method=ES256,priv-key=" + testbed.NewCA(t).Issue("signer").KeyFile,
	}
}

func TestTokenWorksEverywhereUntilItsOwnUserChanges(t *testing.T) {
	t.Parallel()
	for kind, flag := range tokenKinds(t) {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			c, root, alice := secured(t, testbed.Options{Size: 3, Flags: []string{flag}})
			everywhere := func(what string, want error) {
				t.Helper()
				for _, m := range c.Members {
					there := alice.at(m)
					expect(t, what+": put on "+m.Name, there.put("alice/k", 0), want)
					expect(t, what+": get on "+m.Name, there.get("alice/k"), want)
				}
			}
			everywhere("at first", nil)
			root.addUser("bob")
			everywhere("after another user is added", nil)
			c.Followers()[0].Restart()
			everywhere("after a restart", nil)
			root.ok(root.auth.UserRevokeRole(root.ctx, &pb.AuthUserRevokeRoleRequest{Name: "alice", Role: "alice"}))
			everywhere("without the role", errDenied)
			root.ok(root.auth.UserChangePassword(root.ctx, &pb.AuthUserChangePasswordRequest{Name: "alice", Password: "new"}))
			everywhere("after a new password", errBadToken)
			root.ok(root.auth.AuthDisable(root.ctx, &pb.AuthDisableRequest{}))
			everywhere("with auth off", nil)
		})
	}
}

func TestIdleTokenExpiresAndTheGoClientLogsInAgain(t *testing.T) {
	t.Parallel()
	const ttl = 2 * time.Second
	c, _, alice := secured(t, testbed.Options{Flags: []string{"--auth-token-ttl=2"}})
	client := c.Client()
	time.Sleep(ttl + ttl/4) // Polling would keep the token alive.
	expect(t, "the old token", alice.get("alice/k"), errBadToken)
	expect(t, "the client", errOf(client.Put(testbed.Context(t), "k", "v")), nil)
}

func TestCertificateNamesAUserUnlessATokenDoes(t *testing.T) {
	t.Parallel()
	c, root, alice := secured(t, testbed.Options{TLS: true})
	root.ok(root.auth.UserAdd(root.ctx, &pb.AuthUserAddRequest{Name: "robot", Options: &authpb.UserAddOptions{NoPassword: true}}))
	root.ok(root.auth.UserGrantRole(root.ctx, &pb.AuthUserGrantRoleRequest{User: "robot", Role: "alice"}))
	holding := func(name string) caller {
		return anonymous(t, c.Members[0], grpc.WithTransportCredentials(credentials.NewTLS(c.CA.ClientTLS(c.CA.Issue(name)))))
	}
	expect(t, "robot in its prefix", holding("robot").put("alice/k", 0), nil)
	expect(t, "robot elsewhere", holding("robot").put("k", 0), errDenied)
	expect(t, "no such user", holding("stranger").get("alice/k"), errDenied)
	expect(t, "root", holding("root").put("k", 0), nil)
	expect(t, "root's certificate with alice's token", holding("root").with(alice.token).put("k", 0), errDenied)
	expect(t, "root's certificate with a bad token", holding("root").with("stale").put("k", 0), errBadToken)
}

func TestGatewayLendsNoCertificateName(t *testing.T) {
	t.Parallel()
	c, root, alice := secured(t, testbed.Options{TLS: true})
	m := c.Members[0]
	// Were the gateway to call as the server, it would be root.
	m.Cert = c.CA.Issue("root")
	m.Restart()
	post := func(commonName, token string) int {
		body := strings.NewReader(`{"key":"YWxpY2Uvaw=="}`) // alice/k
		req, err := http.NewRequestWithContext(root.ctx, http.MethodPost, m.ClientURL+"/v3/kv/put", body)
		root.ok(req, err)
		if token != "" {
			req.Header.Set("Authorization", token)
		}
		transport := &http.Transport{TLSClientConfig: c.CA.ClientTLS(c.CA.Issue(commonName)), DisableKeepAlives: true}
		resp, err := transport.RoundTrip(req)
		root.ok(resp, err)
		root.ok(io.Copy(io.Discard, resp.Body))
		root.ok(nil, resp.Body.Close())
		return resp.StatusCode
	}
	for _, name := range []string{"", "root"} {
		if code := post(name, ""); code != http.StatusBadRequest {
			t.Errorf("certificate %q and no token: status %d", name, code)
		}
	}
	if n := root.count("alice/"); n != 0 {
		t.Fatal("the put went through")
	}
	if code := post("", "Bearer "+alice.token); code != http.StatusOK || root.count("alice/") != 1 {
		t.Errorf("with a token: status %d", code)
	}
}

func TestLogRecordsChangesAndFailedLoginsButNoSecrets(t *testing.T) {
	t.Parallel()
	c, root, alice := secured(t, testbed.Options{Flags: []string{"--log-level=debug"}})
	root.addUser("bob")
	_, err := alice.auth.Authenticate(alice.ctx, &pb.AuthenticateRequest{Name: "eve", Password: password("eve")})
	expect(t, "an unknown user", err, rpctypes.ErrGRPCAuthFailed)
	m := c.Members[0]
	m.WaitLog(`"name":"eve"`)
	for text, want := range map[string]bool{
		`UserGrantRole","caller":"root"`: true,
		`"user":"bob","role":"bob"`:      true,
		password(""):                     false,
		"$2a$":                           false,
		root.token:                       false,
	} {
		if strings.Contains(m.Log(), text) != want {
			t.Errorf("is %s in the log? Want %v", text, want)
		}
	}
	for line := range strings.Lines(m.Log()) {
		if strings.Count(line, `"caller":`) > 1 {
			t.Errorf("log stores refuse a record that has a key twice: %s", line)
		}
	}
}

func TestBadTokenSettingStopsTheStart(t *testing.T) {
	t.Parallel()
	m := testbed.New(t, testbed.Options{Flags: []string{"--auth-token=jwt,sign-method=ES256"}}).Members[0]
	m.Launch()
	if log, err := m.Output(); err == nil || !strings.Contains(log, "priv-key") {
		t.Fatalf("exit: %v; log: %s", err, log)
	}
}
