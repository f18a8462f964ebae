package probe

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Cluster keeps a connection to each member of a cluster, as members come and
// go. One goroutine uses it at a time.
type Cluster struct {
	targets []Target
	access  Access
	conns   map[uint64]*Member
}

// Listed is a member of the cluster, with a connection or the reason for none.
// A member that has a connection may have stopped since that was made.
type Listed struct {
	*pb.Member
	Conn *Member
	Err  error
}

// NewCluster returns the cluster that the targets belong to. It does not dial yet.
func NewCluster(targets []Target, a Access) *Cluster {
	return &Cluster{targets: targets, access: a, conns: map[uint64]*Member{}}
}

// Close drops the connections.
func (c *Cluster) Close() {
	for id := range c.conns {
		c.Forget(id)
	}
}

// Forget drops the connection to a member, so that Members dials it again.
func (c *Cluster) Forget(id uint64) {
	if conn := c.conns[id]; conn != nil {
		conn.Close()
		delete(c.conns, id)
	}
}

// Members returns the cluster's members in order of name, and dials those that
// have no connection. It needs no quorum, and fails only if no member answers.
func (c *Cluster) Members(ctx context.Context) ([]Listed, error) {
	members, voter, err := c.list(ctx)
	if voter == nil {
		dialErr := c.dialTargets(ctx)
		members, voter, err = c.list(ctx)
		err = errors.Join(dialErr, err)
	}
	if voter == nil {
		return nil, err
	}
	listed := make([]Listed, len(members))
	var wg sync.WaitGroup
	for i, m := range members {
		l := &listed[i]
		l.Member = m
		l.Conn = c.conns[m.ID]
		delete(c.conns, m.ID)
		if l.Conn == nil {
			wg.Go(func() { l.Conn, l.Err = c.dialListed(ctx, m, voter) })
		}
	}
	wg.Wait()
	c.Close() // What is left leads to no member.
	for _, l := range listed {
		if l.Conn != nil {
			c.conns[l.ID] = l.Conn
		}
	}
	slices.SortFunc(listed, func(a, b Listed) int { return strings.Compare(a.Name, b.Name) })
	return listed, nil
}

// list returns the first member list that arrives, and who sent it.
func (c *Cluster) list(ctx context.Context) (members []*pb.Member, from *Member, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.access.Timeout)
	defer cancel()
	conns := slices.Collect(maps.Values(c.conns))
	errs := make([]error, len(conns))
	var first sync.Once
	var wg sync.WaitGroup
	for i, conn := range conns {
		wg.Go(func() {
			response, err := pb.NewClusterClient(conn.ActiveConnection()).MemberList(ctx, &pb.MemberListRequest{})
			if err != nil {
				errs[i] = fmt.Errorf("asking %s for the members: %s", conn.Endpoint, Cause(err))
				return
			}
			first.Do(func() {
				members = response.Members
				from = conn
				cancel()
			})
		})
	}
	wg.Wait()
	if from == nil {
		return nil, nil, errors.Join(errs...)
	}
	return members, from, nil
}

// dialTargets replaces all connections by those to the targets that answer.
func (c *Cluster) dialTargets(ctx context.Context) error {
	c.Close()
	errs := make([]error, len(c.targets))
	clusters := map[uint64]bool{}
	var mu sync.Mutex
	var wg sync.WaitGroup
	for i, t := range c.targets {
		wg.Go(func() {
			conn, st, err := Dial(ctx, t, c.access)
			if err != nil {
				errs[i] = err
				return
			}
			mu.Lock()
			defer mu.Unlock()
			c.Forget(st.Header.GetMemberId()) // One member may be given under two names.
			c.conns[st.Header.GetMemberId()] = conn
			clusters[st.Header.GetClusterId()] = true
		})
	}
	wg.Wait()
	if len(clusters) > 1 {
		c.Close()
		return errors.New("the endpoints belong to different clusters")
	}
	return errors.Join(errs...)
}

// dialListed tries a member's client URLs in turn. A learner takes no password,
// so it gets the token that a voter gives for it.
func (c *Cluster) dialListed(ctx context.Context, m *pb.Member, voter *Member) (*Member, error) {
	a := c.access
	if m.IsLearner && a.Client.Username != "" {
		limited, cancel := context.WithTimeout(ctx, a.Timeout)
		defer cancel()
		login, err := voter.Authenticate(limited, a.Client.Username, a.Client.Password)
		if err != nil && !errors.Is(err, rpctypes.ErrAuthNotEnabled) {
			return nil, fmt.Errorf("logging in for a learner: %w", err)
		}
		a.Client.Username = ""
		a.Client.Password = ""
		a.Client.Token = (*pb.AuthenticateResponse)(login).GetToken()
	}
	problem := errors.New("it was added but has never started")
	for _, url := range m.ClientURLs {
		conn, st, err := Dial(ctx, Target{Endpoint: url}, a)
		switch {
		case err != nil:
			problem = err
		case st.Header.GetMemberId() != m.ID:
			conn.Close()
			problem = fmt.Errorf("its URL %s leads to another member", url)
		default:
			return conn, nil
		}
	}
	return nil, problem
}
