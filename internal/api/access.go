package api

import (
	"context"
	"errors"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/credentials"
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

// token is what a call presented, and whom that was last found to name.
type token struct {
	text      string
	presented bool
	caller    wire.Caller
}

var errWouldWait = errors.New("the token is ahead of this member")

// tokenOf finds a call's token, and verifies it if that takes no waiting.
func (a *access) tokenOf(ctx context.Context) token {
	md := backend.Metadata(ctx)
	for _, key := range [...]string{rpctypes.TokenFieldNameGRPC, rpctypes.TokenFieldNameSwagger} {
		values := md[key]
		if len(values) == 0 {
			continue
		}
		t := token{text: strings.TrimPrefix(values[0], "Bearer "), presented: true}
		notNow := func(context.Context) (*auth.State, error) { return nil, errWouldWait }
		t.caller, _ = a.tokens.Verify(ctx, a.node.View().Auth, t.text, notNow) // identify tells why not.
		return t
	}
	return token{}
}

// admit applies a method's rule, and returns the caller. request is nil for a
// stream.
func (a *access) admit(ctx context.Context, method string, t *token, request any) (wire.Caller, error) {
	rule, known := ruleFor(method)
	if !known {
		return wire.Caller{}, rpctypes.ErrGRPCPermissionDenied
	}
	if rule.check == nil {
		return wire.Caller{}, nil
	}
	caller := t.caller
	if caller.User == "" {
		var err error
		caller, err = a.identify(ctx, t)
		if err != nil {
			return wire.Caller{}, err
		}
	}
	return caller, a.ConfirmRefusal(ctx, func(v *state.View) error { return rule.check(v.Auth, caller, request) })
}

// identify returns who made a call: the user of its token if it has one, else
// the name on its certificate, else nobody. It counts as a use of the token.
func (a *access) identify(ctx context.Context, t *token) (wire.Caller, error) {
	if t.presented {
		local := a.node.View().Auth
		caller, err := a.tokens.Verify(ctx, local, t.text, a.currentAuth)
		switch {
		case err == nil:
			t.caller = caller
			return caller, nil
		case !local.Enabled():
			// Clients go on sending their last token after auth is disabled.
		case t.caller.User != "" && a.tokens.LapseWhenIdle():
			// An open stream cannot be given a new token, so idleness does not
			// lock it out. A new password does, through the caller's stamp.
			return t.caller, nil
		default:
			return wire.Caller{}, err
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
	if len(backend.Metadata(ctx)["grpcgateway-accept"]) > 0 {
		return ""
	}
	return info.State.VerifiedChains[0][0].Subject.CommonName
}
