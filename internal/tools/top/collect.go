// Package top adds up the accounts of a cluster's members, and prints them.
//
// A member that gives no accounts is named in the report, with the reason. Every
// name in a report is printable: one that was not is quoted as Go quotes it.
package top

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// LongestWindow is how far back members keep their accounts.
const LongestWindow = 10 * time.Minute

var (
	// ErrNoAccounts means that a server does not know the call for its accounts.
	ErrNoAccounts = errors.New("the server keeps no accounts: it is etcd, or an older release of Tenure")
	// ErrNotRoot means that auth is enabled, and the caller lacks the root role.
	ErrNotRoot = errors.New("permission denied: the accounts need the root role")
)

// Collector reads the accounts of a whole cluster. It is safe for concurrent use.
type Collector struct {
	mu      sync.Mutex
	cluster *probe.Cluster
}

// NewCollector returns a collector for the cluster that the targets belong to.
// It must be closed.
func NewCollector(targets []probe.Target, a probe.Access) *Collector {
	return &Collector{cluster: probe.NewCluster(targets, a)}
}

// Close drops the connections.
func (c *Collector) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cluster.Close()
}

// Collect returns what the cluster has served in the last stretch of time,
// heaviest first. It fails only if no member gives its accounts.
func (c *Collector) Collect(ctx context.Context, window time.Duration) (*Report, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	members, err := c.cluster.Members(ctx)
	if err != nil {
		return nil, err
	}
	answers := askAll(ctx, members, window)
	var problems []error
	for _, a := range answers {
		if errors.Is(a.Err, errTokenLapsed) {
			c.cluster.Forget(a.ID)
		}
		if a.Err != nil {
			problems = append(problems, a.Err)
		}
	}
	if len(problems) == len(answers) {
		return nil, mainCause(problems)
	}
	return Sum(answers), nil
}

// askAll has only one member count the leases, since that takes a pass over them all.
func askAll(ctx context.Context, members []probe.Listed, window time.Duration) []Answer {
	answers := make([]Answer, len(members))
	ask := func(i int, countLeases bool) {
		request := &adminpb.AccountsRequest{WindowNanos: int64(window), CountLeases: countLeases}
		answers[i].Accounts, answers[i].Err = Ask(ctx, members[i].Conn, request)
	}
	var wg sync.WaitGroup
	for i, m := range members {
		answers[i] = Answer{Name: m.Name, ID: m.ID, Err: m.Err}
		if m.Conn != nil {
			wg.Go(func() { ask(i, i == 0) })
		}
	}
	wg.Wait()
	if first := slices.IndexFunc(answers, func(a Answer) bool { return a.Err == nil }); first > 0 {
		ask(first, true)
	}
	return answers
}

// mainCause says once what is true of every member that answered.
func mainCause(problems []error) error {
	all := errors.Join(problems...)
	for _, cause := range []error{ErrNoAccounts, ErrNotRoot} {
		if errors.Is(all, cause) {
			return cause
		}
	}
	return all
}

// errTokenLapsed is met on a learner, whose connection cannot log in again by itself.
var errTokenLapsed = errors.New("it no longer accepts the token")

// Ask reads one member's accounts.
func Ask(ctx context.Context, m *probe.Member, request *adminpb.AccountsRequest) (*adminpb.AccountsResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, m.Timeout)
	defer cancel()
	response, err := adminpb.NewActivityClient(m.ActiveConnection()).Accounts(ctx, request)
	switch status.Code(err) {
	case codes.OK:
		return response, nil
	case codes.Unimplemented:
		return nil, ErrNoAccounts
	case codes.PermissionDenied:
		return nil, ErrNotRoot
	case codes.Unauthenticated:
		return nil, errTokenLapsed
	}
	return nil, fmt.Errorf("asking %s: %s", m.Endpoint, probe.Cause(err))
}
