package api

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/tenure-db/tenure/internal/node"
)

func TestEveryMethodHasARuleAndEveryRuleAMethod(t *testing.T) {
	api, err := New(new(node.Node), Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer api.Close()
	server := grpc.NewServer()
	defer server.Stop()
	api.Register(server)

	served := map[string]bool{}
	for service, info := range server.GetServiceInfo() {
		for _, m := range info.Methods {
			method := "/" + service + "/" + m.Name
			served[method] = true
			if _, ok := ruleFor(method); !ok {
				t.Errorf("%s has no rule", method)
			}
		}
	}
	for method := range rules {
		if !served[method] {
			t.Errorf("%s has a rule but is not served", method)
		}
	}
}

func TestMethodWithoutARuleIsRefused(t *testing.T) {
	_, err := new(access).admit(t.Context(), "/etcdserverpb.KV/Future", new(token), nil)
	if !errors.Is(err, rpctypes.ErrGRPCPermissionDenied) {
		t.Fatalf("got %v, want permission denied", err)
	}
}

func TestOnlyAVerifiedHandshakeGivesACertificateName(t *testing.T) {
	chain := []*x509.Certificate{{Subject: pkix.Name{CommonName: "alice"}}}
	over := func(state tls.ConnectionState) context.Context {
		return peer.NewContext(t.Context(), &peer.Peer{AuthInfo: credentials.TLSInfo{State: state}})
	}
	verified := over(tls.ConnectionState{PeerCertificates: chain, VerifiedChains: [][]*x509.Certificate{chain}})
	for name, test := range map[string]struct {
		ctx  context.Context
		want string
	}{
		"verified":          {verified, "alice"},
		"presented only":    {over(tls.ConnectionState{PeerCertificates: chain}), ""},
		"clear text":        {peer.NewContext(t.Context(), &peer.Peer{}), ""},
		"through a gateway": {metadata.NewIncomingContext(verified, metadata.Pairs("grpcgateway-accept", "*/*")), ""},
	} {
		if got := certificateName(test.ctx); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}
