package gateway

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"

	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/share"
)

// clientCall is one call on behalf of an HTTP client.
type clientCall struct {
	// ctx has the call's metadata.
	ctx context.Context
	// ticket has the API charge the call to that client, and keep charging for
	// each answer until the client has taken it.
	ticket *share.Ticket
	// loan covers the JSON that the client sends.
	loan *share.Loan
}

// begin carries over the headers that mean something to the API. The caller
// must end the call.
func (g *Gateway) begin(r *http.Request) *clientCall {
	md := metadata.MD{}
	for name, values := range r.Header {
		name = strings.ToLower(name)
		key, explicit := strings.CutPrefix(name, "grpc-metadata-")
		if explicit || name == "authorization" || name == "traceparent" || name == "tracestate" || name == "tenure-ttl" {
			md.Append(key, values...)
		}
	}
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	conn := share.ConnAt(local)
	ticket := g.opts.Relay.Issue(conn, r.UserAgent(), md)
	return &clientCall{ctx: metadata.NewOutgoingContext(r.Context(), md), ticket: ticket, loan: g.opts.Requests.NewLoan(conn.Client())}
}

func (x *clientCall) end() {
	x.ticket.Close()
	x.loan.Repay()
}

func (x *clientCall) charged(r io.Reader) *chargedReader {
	return &chargedReader{Reader: r, ctx: x.ctx, loan: x.loan}
}
