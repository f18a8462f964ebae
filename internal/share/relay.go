package share

import (
	"context"
	"net"
	"strconv"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
)

// ticketKey is the metadata that names a call's Ticket. It is read only on a
// Relay's own connection, so it means nothing from a network client.
const ticketKey = "tenure-gateway-ticket"

var (
	errNoConn   = status.Error(codes.Internal, "tenure: the call's listener does not come from share.Listener")
	errNoTicket = status.Error(codes.Canceled, "tenure: the gateway's client has gone")
)

// Relay ties the calls that the gateway makes to the clients that it makes them
// for. The zero value is ready for use.
type Relay struct {
	mu      sync.Mutex
	issued  uint64
	tickets map[string]*Ticket
}

// Listener returns l as the listener that the gateway, and nobody else, dials.
func (r *Relay) Listener(l net.Listener) net.Listener { return listener{Listener: l, relay: r} }

// Ticket stands for one relayed call. It keeps the loans of each response until
// the real client has taken it, which is long after the gateway has.
type Ticket struct {
	// Agent is the real client's user agent, which gRPC would replace with its own.
	Agent string

	relay *Relay
	id    string
	conn  *Conn

	mu sync.Mutex
	// unread has an entry for each response, oldest first.
	unread []Loans
	closed bool
}

// Loans is what one response holds. Either loan may be nil.
type Loans [2]*Loan

// Sent calls Sent on each loan.
func (ls Loans) Sent() {
	for _, l := range ls {
		l.Sent()
	}
}

// Repay repays each loan.
func (ls Loans) Repay() {
	for _, l := range ls {
		l.Repay()
	}
}

// Issue returns a ticket for a call on behalf of conn, and names it in the
// call's metadata, in place of any that the client put there. It must be closed.
func (r *Relay) Issue(conn *Conn, agent string, md metadata.MD) *Ticket {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.tickets == nil {
		r.tickets = map[string]*Ticket{}
	}
	r.issued++
	t := &Ticket{Agent: agent, relay: r, id: strconv.FormatUint(r.issued, 10), conn: conn}
	r.tickets[t.id] = t
	md.Set(ticketKey, t.id)
	return t
}

// Origin returns the connection of the client that a gRPC call is for, and the
// call's ticket if the gateway relayed it.
func Origin(ctx context.Context) (*Conn, *Ticket, error) {
	var conn *Conn
	if p, ok := peer.FromContext(ctx); ok {
		conn = ConnAt(p.LocalAddr)
	}
	if conn == nil {
		return nil, nil, errNoConn
	}
	if conn.relay == nil {
		return conn, nil, nil
	}
	ids := metadata.ValueFromIncomingContext(ctx, ticketKey)
	conn.relay.mu.Lock()
	defer conn.relay.mu.Unlock()
	if len(ids) != 1 || conn.relay.tickets[ids[0]] == nil {
		return nil, nil, errNoTicket
	}
	t := conn.relay.tickets[ids[0]]
	return t.conn, t, nil
}

// Hold takes charge of the next response's loans, even if it has none.
func (t *Ticket) Hold(loans Loans) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		loans.Repay()
		return
	}
	t.unread = append(t.unread, loans)
}

// Taken repays the loans of the oldest response.
func (t *Ticket) Taken() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.unread) > 0 {
		t.unread[0].Repay()
		t.unread = t.unread[1:]
	}
}

// Close ends the call, and repays all its loans.
func (t *Ticket) Close() {
	t.relay.mu.Lock()
	delete(t.relay.tickets, t.id)
	t.relay.mu.Unlock()

	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	for _, loans := range t.unread {
		loans.Repay()
	}
	t.unread = nil
}
