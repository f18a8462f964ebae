package backend

import (
	"context"

	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/wire"
)

// describeClient returns what a command says of its client. Before format 2 that
// is nothing, and the lease is granted or revoked all the same.
func (b *Backend) describeClient(ctx context.Context, cmd *wire.Command) string {
	if !cmd.NamesClient() || b.node.View().Cluster.Format < wire.Format2 {
		return ""
	}
	who := share.IdentityOf(ctx)
	return wire.Client{User: who.User, Certificate: who.Certificate, Address: who.Address, Agent: who.Agent}.Encode()
}
