package auth

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"runtime"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/share"
)

// maxPasswordCalls bounds the calls that are hashing or waiting to. Past it, a call
// of the client that has most is refused with "too many requests".
const maxPasswordCalls = 1024

// etcd sends this text, though rpctypes has no value for it.
var errNoPasswordUser = status.Error(codes.Unknown, "auth: authentication failed, password was given for no password user")

// Passwords hashes and checks passwords. Anyone can ask for a check, and each
// takes tens of milliseconds, so only a few run at once and the rest wait.
// Clients take turns.
type Passwords struct {
	cost  int
	turns *share.Pool
}

// NewPasswords returns a hasher with the given bcrypt cost. As in etcd, a cost
// that bcrypt does not allow means its default. metrics may be nil.
func NewPasswords(cost int, metrics prometheus.Registerer) *Passwords {
	if cost < bcrypt.MinCost || cost > bcrypt.MaxCost {
		cost = bcrypt.DefaultCost
	}
	// One CPU is left for the calls of everybody else.
	running := max(runtime.GOMAXPROCS(0)-1, 1)
	p := &Passwords{cost: cost, turns: share.NewPool(share.Options{Limit: int64(running), MaxWaiting: max(maxPasswordCalls-running, 1)})}
	promauto.With(metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_auth_password_calls",
		Help: "Calls that are hashing a password or waiting to.",
	}, func() float64 { return float64(p.turns.Used() + p.turns.Waiting()) })
	promauto.With(metrics).NewCounterFunc(prometheus.CounterOpts{
		Name: "tenure_auth_password_calls_refused_total",
		Help: "Calls refused because too many were waiting to hash a password.",
	}, func() float64 { return float64(p.turns.Overflows()) })
	return p
}

func (p *Passwords) inTurn(ctx context.Context, work func() error) error {
	turn := p.turns.NewLoan(share.ClientOf(ctx))
	defer turn.Repay()
	if err := turn.Cover(ctx, 1); err != nil {
		return err
	}
	return work()
}

// Hash returns the value for a request's HashedPassword field.
func (p *Passwords) Hash(ctx context.Context, password string) (string, error) {
	var hash []byte
	err := p.inTurn(ctx, func() (err error) {
		hash, err = bcrypt.GenerateFromPassword([]byte(password), p.cost)
		return err
	})
	return base64.StdEncoding.EncodeToString(hash), err
}

// Check verifies a user's password. An unknown user gets the same error as a
// wrong password, after as much work.
func (p *Passwords) Check(ctx context.Context, s *State, name, password string) error {
	u := s.users[name]
	switch {
	case !s.enabled:
		return rpctypes.ErrGRPCAuthNotEnabled
	case u == nil:
		// Well formed, with a salt and a digest of zeros.
		u = &user{hash: fmt.Appendf(nil, "$2a$%02d$%s", p.cost, bytes.Repeat([]byte("."), 53))}
	case u.noPassword:
		return errNoPasswordUser
	}
	return p.inTurn(ctx, func() error {
		if bcrypt.CompareHashAndPassword(u.hash, []byte(password)) != nil || s.users[name] == nil {
			return rpctypes.ErrGRPCAuthFailed
		}
		return nil
	})
}
