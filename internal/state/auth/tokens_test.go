package auth

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/golang-jwt/jwt/v5"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/wire"
)

var errInvalid = rpctypes.ErrGRPCInvalidAuthToken

func newTokens(t *testing.T, spec string) *Tokens {
	t.Helper()
	tokens, err := NewTokens(TokenOptions{Spec: spec, TTL: time.Minute})
	if err != nil {
		t.Fatal(err)
	}
	return tokens
}

func (r *replica) login(tokens *Tokens) string {
	r.t.Helper()
	if cmd, needed, err := tokens.Setup(r.State); err != nil || (needed && r.apply(cmd) != nil) {
		r.t.Fatal("setup failed", err)
	}
	token, err := tokens.Issue(r.State, "alice")
	if err != nil {
		r.t.Fatal(err)
	}
	return token
}

func (r *replica) latest(context.Context) (*State, error) { return r.State, nil }

func (r *replica) verify(tokens *Tokens, token string) error {
	r.t.Helper()
	caller, err := tokens.Verify(r.t.Context(), r.State, token, r.latest)
	if err == nil && (caller.User != "alice" || caller.Stamp == 0) {
		r.t.Errorf("the token names %+v", caller)
	}
	return err
}

func TestSimpleTokenLastsWhileEachMemberSeesItUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReplica(t)
		issuer, other := newTokens(t, "simple"), newTokens(t, "simple")
		token := r.login(issuer)
		for range 5 {
			time.Sleep(59 * time.Second)
			expect(t, "in use", r.verify(other, token), nil)
		}
		expect(t, "where it was not used", r.verify(issuer, token), errInvalid)
		time.Sleep(time.Minute)
		expect(t, "left idle", r.verify(other, token), errInvalid)
	})
}

func TestLaggingMemberCatchesUpBeforeJudgingAToken(t *testing.T) {
	r := newReplica(t)
	beforeKey := r.State
	first := r.login(newTokens(t, "simple"))
	beforeChange := r.State
	r.must(&pb.AuthUserChangePasswordRequest{Name: "alice"})
	for token, behind := range map[string]*State{first: beforeKey, r.login(newTokens(t, "simple")): beforeChange} {
		cutOff := func(context.Context) (*State, error) { return nil, rpctypes.ErrGRPCNoLeader }
		_, err := newTokens(t, "simple").Verify(t.Context(), behind, token, cutOff)
		expect(t, "behind and cut off", err, rpctypes.ErrGRPCNoLeader)
		_, err = newTokens(t, "simple").Verify(t.Context(), behind, token, r.latest)
		expect(t, "behind", err, nil)
		_, err = newTokens(t, "simple").Verify(t.Context(), r.State, token, cutOff)
		expect(t, "current and cut off", err, nil)
	}
}

func TestFirstTokenKeyStands(t *testing.T) {
	r, tokens := newReplica(t), newTokens(t, "simple")
	late, _, _ := tokens.Setup(r.State)
	token := r.login(tokens)
	expect(t, "the loser's setup", r.apply(late), nil)
	expect(t, "the winner's token", r.verify(tokens, token), nil)
}

func TestAlteredOrForeignSimpleTokenIsRefused(t *testing.T) {
	r, tokens := newReplica(t), newTokens(t, "simple")
	token := r.login(tokens)
	for i := range token {
		expect(t, "truncated", r.verify(tokens, token[:i]), errInvalid)
		expect(t, "altered", r.verify(tokens, token[:i]+string(token[i]^1)+token[i+1:]), errInvalid)
	}
	expect(t, "another cluster's", r.verify(tokens, newReplica(t).login(tokens)), errInvalid)
}

func TestFullCacheDropsIdleTokensAndKeepsBusyOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 4 << 10
		r, tokens := newReplica(t), newTokens(t, "simple")
		tokens.recent = newTokenCache(limit, nil)
		busy := r.login(tokens)
		for range 500 {
			time.Sleep(time.Second)
			expect(t, "new token", r.verify(tokens, r.login(tokens)), nil)
			expect(t, "busy token", r.verify(tokens, busy), nil)
			if n := len(tokens.recent.byToken); n > limit/cachedTokenBytes {
				t.Fatalf("the cache holds %d tokens", n)
			}
		}
		time.Sleep(time.Hour)
		expect(t, "new token", r.verify(tokens, r.login(tokens)), nil)
		if n := len(tokens.recent.byToken); n != 1 {
			t.Fatalf("the cache holds %d tokens after all but one expired", n)
		}
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func writeFile(t *testing.T, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "key")
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// keyOptions returns the options that name the two halves of a key.
func keyOptions(t *testing.T, key crypto.Signer) (private, public string) {
	t.Helper()
	write := func(kind string, der []byte) string {
		return writeFile(t, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
	}
	return ",priv-key=" + write("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(key))),
		",pub-key=" + write("PUBLIC KEY", must(x509.MarshalPKIXPublicKey(key.Public())))
}

func ecKey() crypto.Signer { return must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)) }

func TestJWTVerifiesWithThePublicKeyAloneUntilItExpires(t *testing.T) {
	rsaKey := must(rsa.GenerateKey(rand.Reader, 2048))
	edKey := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	for method, key := range map[string]crypto.Signer{"ES256": ecKey(), "RS256": rsaKey, "PS512": rsaKey, "EdDSA": edKey} {
		private, public := keyOptions(t, key)
		synctest.Test(t, func(t *testing.T) {
			r, spec := newReplica(t), "jwt,ttl=10s,sign-method="+method
			token := r.login(newTokens(t, spec+private+public))
			verifier := newTokens(t, spec+public)
			_, err := verifier.Issue(r.State, "alice")
			expect(t, method+" without a private key", err, errVerifyOnly)
			time.Sleep(9 * time.Second)
			expect(t, method, r.verify(verifier, token), nil)
			expect(t, method+" by the private key", r.verify(newTokens(t, spec+private), token), nil)
			time.Sleep(time.Second)
			expect(t, method+" expired", r.verify(verifier, token), errInvalid)
		})
	}
}

func TestJWTFromAnotherIssuerNeedsEtcdsClaimsAndOurMethod(t *testing.T) {
	secret := []byte("shared secret")
	r, tokens := newReplica(t), newTokens(t, "jwt,sign-method=HS256,priv-key="+writeFile(t, secret))
	mint := func(method jwt.SigningMethod, key any, revision any) string {
		return must(jwt.NewWithClaims(method, jwt.MapClaims{"username": "alice", "revision": revision}).SignedString(key))
	}
	caller, err := tokens.Verify(t.Context(), r.State, mint(jwt.SigningMethodHS256, secret, 1000), r.latest)
	if err != nil || caller != (wire.Caller{User: "alice", Stamp: 1000}) {
		t.Errorf("got %+v, %v", caller, err)
	}
	for name, token := range map[string]string{
		"no revision":       mint(jwt.SigningMethodHS256, secret, nil),
		"negative revision": mint(jwt.SigningMethodHS256, secret, -1),
		"other secret":      mint(jwt.SigningMethodHS256, []byte("other"), 1000),
		"other method":      mint(jwt.SigningMethodHS384, secret, 1000),
		"unsigned":          mint(jwt.SigningMethodNone, jwt.UnsafeAllowNoneSignatureType, 1000),
	} {
		expect(t, name, r.verify(tokens, token), errInvalid)
	}
}

func TestBadTokenOptionsNameTheirFault(t *testing.T) {
	private, _ := keyOptions(t, ecKey())
	_, otherPublic := keyOptions(t, ecKey())
	const es256 = "jwt,sign-method=ES256"
	for spec, want := range map[string]string{
		"jtw":                                   `unknown kind "jtw"`,
		"jwt":                                   "sign-method must be",
		"jwt,sign-method=none":                  "sign-method must be",
		"jwt,sign-method=HS256":                 "needs priv-key",
		es256:                                   "needs priv-key",
		es256 + ",ttl":                          "name=value",
		es256 + ",tll=1s":                       `unknown option "tll"`,
		es256 + private + private:               "given twice",
		es256 + private + ",ttl=5":              "not a positive duration",
		es256 + private + otherPublic:           "not a pair",
		es256 + ",pub-key=" + t.TempDir():       "pub-key: ",
		es256 + ",pub-key=" + writeFile(t, nil): "is empty",
		"jwt,sign-method=RS256" + private:       "priv-key: ",
		"jwt,sign-method=ES512" + private:       "cannot sign with ES512",
	} {
		if _, err := NewTokens(TokenOptions{Spec: spec}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", spec, err, want)
		}
	}
}
