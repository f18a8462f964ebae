package auth

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/crypto/bcrypt"
)

func TestOnlyTheRightPasswordPasses(t *testing.T) {
	p := NewPasswords(bcrypt.MinCost, nil)
	hash, err := p.Hash(t.Context(), "secret")
	if err != nil {
		t.Fatal(err)
	}
	r := newReplica(t)
	r.must(&pb.AuthUserAddRequest{Name: "bob", HashedPassword: hash},
		&pb.AuthUserAddRequest{Name: "cert", HashedPassword: hash, Options: &authpb.UserAddOptions{NoPassword: true}})
	check := func(name, password string) error { return p.Check(t.Context(), r.State, name, password) }
	expect(t, "right", check("bob", "secret"), nil)
	expect(t, "wrong", check("bob", "Secret"), rpctypes.ErrGRPCAuthFailed)
	expect(t, "unknown user", check("eve", ""), rpctypes.ErrGRPCAuthFailed)
	expect(t, "empty hash", check("alice", ""), rpctypes.ErrGRPCAuthFailed)
	expect(t, "certificate only", check("cert", "secret"), errNoPasswordUser)
}

func TestCallsWaitingToHashAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPasswords(bcrypt.MinCost, nil)
		busy, finish := context.WithCancel(t.Context())
		var calls sync.WaitGroup
		for range maxPasswordCalls {
			calls.Go(func() { expect(t, "in turn", p.inTurn(t.Context(), func() error { <-busy.Done(); return nil }), nil) })
		}
		synctest.Wait()
		_, err := p.Hash(t.Context(), "x")
		expect(t, "while full", err, rpctypes.ErrGRPCRequestTooManyRequests)
		finish()
		calls.Wait()
		_, err = p.Hash(t.Context(), "x")
		expect(t, "afterwards", err, nil)
	})
}
