package feed

import (
	"context"

	"google.golang.org/grpc"
)

// Conn is a connection to one member of the source, for calls that a feed does not
// make. It logs in again when its token lapses, and repeats no call that may have applied.
type Conn struct {
	*grpc.ClientConn
	Endpoint  string
	ClusterID uint64

	member *member
}

// Connect returns a connection to a member that answers a linearizable read. It prefers
// the leader, since any other member of etcd forwards renewals one at a time.
func (s *Source) Connect(ctx context.Context) (*Conn, error) {
	m, err := s.connectToBest(ctx, leads)
	if err != nil {
		return nil, err
	}
	return &Conn{ClientConn: m.conn, Endpoint: m.endpoint, ClusterID: m.greeting.GetClusterId(), member: m}, nil
}

// Blame names the member in an error, and makes a refusal of the credentials an ErrDenied.
func (c *Conn) Blame(err error) error { return c.member.blame(err) }

// Close ends the connection, and the calls on it.
func (c *Conn) Close() { c.member.close() }
