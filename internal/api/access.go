package api

import (
	"context"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/wire"
)

// AuthOptions configures how callers prove who they are. The zero value gives
// simple tokens that last five minutes, and ignores certificate names.
type AuthOptions struct {
	// Token is the value of --auth-token. Members must agree on it.
	Token string
	// TokenTTL is how long an unused simple token lasts.
	TokenTTL time.Duration
	// BcryptCost is the cost of new password hashes.
	BcryptCost int
	// ClientCertAuth takes the common name of a verified client certificate
	// as the user of a call that has no token.
	ClientCertAuth bool
}

// access identifies callers and holds them to the table of rules.
type access struct {
	*backend.Backend
	node      *node.Node
	tokens    *auth.Tokens
	passwords *auth.Passwords
	certNames bool
}

func newAccess(n *node.Node, b *backend.Backend, o Options) (*access, error) {
	tokens, err := auth.NewTokens(auth.TokenOptions{Spec: o.Auth.Token, TTL: o.Auth.TokenTTL, Metrics: o.Metrics})
	if err != nil {
		return nil, err
	}
	return &access{
		Backend:   b,
		node:      n,
		tokens:    tokens,
		passwords: auth.NewPasswords(o.Auth.BcryptCost, o.Metrics),
		certNames: o.Auth.ClientCertAuth,
	}, nil
}

// admit applies a method's rule, and returns a context that names the caller.
// request is nil for a stream.
func (a *access) admit(ctx context.Context, method string, request any) (context.Context, error) {
	rule, known := rules[method]
	if !known {
		return nil, rpctypes.ErrGRPCPermissionDenied
	}
	if rule.check == nil {
		return ctx, nil
	}
	caller, err := a.identify(ctx)
	if err != nil {
		return nil, err
	}
	err = a.ConfirmRefusal(ctx, func(v *state.View) error { return rule.check(v.Auth, caller, request) })
	if err != nil || caller == (wire.Caller{}) {
		return ctx, err
	}
	return backend.WithCaller(ctx, caller), nil
}

// identify returns who made a call: the user of its token if it has one, else
// the name on its certificate, else nobody. It counts as a use of the token.
func (a *access) identify(ctx context.Context) (wire.Caller, error) {
	token, presented := tokenFrom(ctx)
	if presented {
		local := a.node.View().Auth
		caller, err := a.tokens.Verify(ctx, local, token, a.currentAuth)
		// Clients go on sending their last token after auth is disabled.
		if err == nil || local.Enabled() {
			return caller, err
		}
	}
	if a.certNames {
		return wire.Caller{User: certificateName(ctx)}, nil
	}
	return wire.Caller{}, nil
}

func (a *access) currentAuth(ctx context.Context) (*auth.State, error) {
	v, err := a.node.Read(ctx)
	if err != nil {
		return nil, err
	}
	return v.Auth, nil
}

func tokenFrom(ctx context.Context) (token string, presented bool) {
	for _, key := range [...]string{rpctypes.TokenFieldNameGRPC, rpctypes.TokenFieldNameSwagger} {
		if values := metadata.ValueFromIncomingContext(ctx, key); len(values) > 0 {
			return strings.TrimPrefix(values[0], "Bearer "), true
		}
	}
	return "", false
}

// certificateName returns the common name that the connection's own handshake
// verified. Nothing in a request can supply one, and the JSON gateway's
// connection has no handshake, so its callers never get a name this way.
func certificateName(ctx context.Context) string {
	p, ok := peer.FromContext(ctx)
	if !ok {
		return ""
	}
	info, ok := p.AuthInfo.(credentials.TLSInfo)
	if !ok || len(info.State.VerifiedChains) == 0 {
		return ""
	}
	// A gateway run elsewhere marks its calls so. The certificate is then the
	// gateway's, and lending it to every HTTP client would be a mistake.
	if len(metadata.ValueFromIncomingContext(ctx, "grpcgateway-accept")) > 0 {
		return ""
	}
	return info.State.VerifiedChains[0][0].Subject.CommonName
}
