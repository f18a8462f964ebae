package auth

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/tenure-db/tenure/internal/wire"
)

// defaultTTL is the life of both kinds of token unless configured.
const defaultTTL = 5 * time.Minute

// TokenOptions configures Tokens.
type TokenOptions struct {
	// Spec is the value of --auth-token: "simple", which empty also means, or
	// "jwt" followed by comma-separated options.
	Spec string
	// TTL is how long a simple token lasts on a member after it was issued or
	// last used there. Zero means five minutes.
	TTL time.Duration
	// Metrics receives the series of the token cache. Nil exports none.
	Metrics prometheus.Registerer
}

// claims is what a token says.
type claims struct {
	user    string
	stamp   uint64
	expires time.Time
}

// format is a kind of token.
type format interface {
	sign(s *State, c claims) (string, error)
	// parse returns the claims of a token that is authentic by s. It may leave
	// their expiry to its caller. For a token of the right shape that is not
	// authentic it may return the stamp alone, which may show that s is too old.
	parse(s *State, token string) (c claims, authentic bool)
}

// Tokens issues and verifies tokens. Both kinds are signed, so a login writes
// nothing to the log and its token works on every member. It is safe for
// concurrent use.
type Tokens struct {
	format format
	ttl    time.Duration
	// simple tokens are signed with the state's key, and each use extends them.
	simple bool
	recent *tokenCache
}

// NewTokens parses the options and reads the key files that they name.
func NewTokens(o TokenOptions) (*Tokens, error) {
	t := new(Tokens)
	switch kind, options, _ := strings.Cut(o.Spec, ","); kind {
	case "", "simple":
		t.format = simpleFormat{}
		t.ttl = cmp.Or(o.TTL, defaultTTL)
		t.simple = true
	case "jwt":
		f, err := newJWTFormat(options)
		if err != nil {
			return nil, fmt.Errorf("--auth-token: %w", err)
		}
		t.format = f
		t.ttl = f.ttl
	default:
		return nil, fmt.Errorf("--auth-token: unknown kind %q: use simple or jwt", kind)
	}
	t.recent = newTokenCache(tokenCacheBytes, o.Metrics)
	return t, nil
}

// LapseWhenIdle reports whether tokens end by going unused, and not at a set time.
func (t *Tokens) LapseWhenIdle() bool { return t.simple }

// Setup returns a command that must be applied before tokens can be issued
// from s, if there is one. That happens once each time auth is enabled.
func (t *Tokens) Setup(s *State) (cmd wire.Command, needed bool, err error) {
	if !t.simple || len(s.tokenKey) > 0 {
		return wire.Command{}, false, nil
	}
	key := make([]byte, 32)
	rand.Read(key)
	cmd, err = Command(wire.Caller{System: true}, wrapperspb.Bytes(key))
	return cmd, true, err
}

// Issue returns a token for a user whose password has been checked against s.
// If the password has changed since s, the token is void from the start.
func (t *Tokens) Issue(s *State, user string) (string, error) {
	return t.format.sign(s, claims{user: user, stamp: s.revision, expires: time.Now().Add(t.ttl)})
}

// Verify returns the caller that an authentic, unexpired token names. Whether
// that caller still has any rights is for State.Admit and the Check methods.
//
// A token that another member has just issued can be ahead of s. Verify then
// calls latest, once, for a state that has every acknowledged change.
func (t *Tokens) Verify(ctx context.Context, s *State, token string, latest func(context.Context) (*State, error)) (wire.Caller, error) {
	var extension time.Duration
	if t.simple {
		extension = t.ttl
	}
	if c, ok := t.recent.use(token, extension); ok {
		return wire.Caller{User: c.user, Stamp: c.stamp}, nil
	}
	c, authentic := t.format.parse(s, token)
	// Neither enabling auth nor setting the key raises the revision.
	if c.stamp > s.revision || (c.stamp == s.revision && (!authentic || !s.enabled)) {
		s, err := latest(ctx)
		if err != nil {
			return wire.Caller{}, err
		}
		c, authentic = t.format.parse(s, token)
	}
	now := time.Now()
	// A stamp of zero would pass for a certificate, which no password change voids.
	if !authentic || c.stamp == 0 || !now.Before(c.expires) {
		return wire.Caller{}, rpctypes.ErrGRPCInvalidAuthToken
	}
	if t.simple {
		c.expires = now.Add(t.ttl)
	}
	t.recent.add(token, c)
	return wire.Caller{User: c.user, Stamp: c.stamp}, nil
}
