package doctor

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/tools/probe"
	"github.com/tenure-db/tenure/internal/wake"
)

// evidence is all that the checks know.
type evidence struct {
	now         time.Time
	members     []*member // those that answered; never empty
	unreachable []error
	clusterSize answer[int]
	alarms      answer[[]*pb.AlarmMember]
	compacted   answer[bool] // has history ever been compacted?
	overdue     answer[overdueLeases]
	clientCerts []*x509.Certificate
	skipHash    bool
	prefixes    Prefixes
}

// answer is a measurement, or the reason there is none.
type answer[T any] struct {
	value T
	err   error
}

type member struct {
	name, endpoint string
	before, after  look // a window apart
	hash           answer[hash]
	accounts       answer[*adminpb.AccountsResponse]
	certs          []*x509.Certificate

	conn *probe.Member
}

type look struct {
	status  *clientv3.StatusResponse
	metrics answer[probe.Metrics]
	leases  answer[[]int64] // sorted
}

type hash struct {
	sum                 uint32
	revision, compacted int64
}

// ask makes one request under the member's timeout.
func ask[T any](ctx context.Context, m *probe.Member, request func(context.Context) (T, error)) answer[T] {
	ctx, cancel := context.WithTimeout(ctx, m.Timeout)
	defer cancel()
	value, err := request(ctx)
	return answer[T]{value, err}
}

func gather(ctx context.Context, o Options) (*evidence, error) {
	e := &evidence{skipHash: o.SkipHash, clientCerts: clientCertificates(o.Access.Client.TLS)}
	e.connect(ctx, o.Targets, o.Access)
	if len(e.members) == 0 {
		return nil, errors.Join(e.unreachable...)
	}
	defer func() {
		for _, m := range e.members {
			m.conn.Close()
		}
	}()
	e.readMemberList(ctx, o)
	e.each(func(m *member) { m.accounts = readAccounts(ctx, m.conn) }) // First, to leave out the survey.
	e.each(func(m *member) { m.before = m.look(ctx) })

	// Cluster-wide questions fill the window, side by side so that a cluster
	// with no quorum costs one timeout.
	conn := e.voter()
	var wg sync.WaitGroup
	wg.Go(func() { _ = wake.Sleep(ctx, window) })
	wg.Go(func() { e.overdue = findOverdue(ctx, conn, e.members) })
	wg.Go(func() { e.alarms = readAlarms(ctx, conn) })
	wg.Go(func() { e.compacted = everCompacted(ctx, conn) })
	wg.Go(func() { e.prefixes = surveyPrefixes(ctx, rangeOn(conn), o.PrefixDepth) })
	wg.Wait()

	e.each(func(m *member) { m.after = m.look(ctx) })
	if len(e.members) > 1 && !o.SkipHash {
		e.readHashes(ctx)
	}
	e.now = time.Now()
	return e, ctx.Err()
}

// connect adds the targets that answer, once each however they are spelled. A
// learner takes no password, so it gets the token that a voter gives for it.
func (e *evidence) connect(ctx context.Context, targets []probe.Target, a probe.Access) {
	var learners []probe.Target
	var refusals []error
	for i, err := range e.dial(ctx, targets, a) {
		if err != nil && strings.Contains(err.Error(), rpctypes.ErrorDesc(rpctypes.ErrGRPCNotSupportedForLearner)) {
			learners = append(learners, targets[i])
			refusals = append(refusals, err)
		} else if err != nil {
			e.unreachable = append(e.unreachable, err)
		}
	}
	if len(learners) > 0 && len(e.members) > 0 {
		voter := e.voter()
		login := ask(ctx, voter, func(ctx context.Context) (*clientv3.AuthenticateResponse, error) {
			return voter.Authenticate(ctx, a.Client.Username, a.Client.Password)
		})
		if login.err == nil {
			a.Client.Username = ""
			a.Client.Password = ""
			a.Client.Token = login.value.Token
			refusals = slices.DeleteFunc(e.dial(ctx, learners, a), func(err error) bool { return err == nil })
		}
	}
	e.unreachable = append(e.unreachable, refusals...)
}

// dial adds the targets that answer, and returns for each target why it did not.
func (e *evidence) dial(ctx context.Context, targets []probe.Target, a probe.Access) []error {
	dialed := make([]*member, len(targets))
	errs := make([]error, len(targets))
	var wg sync.WaitGroup
	for i, t := range targets {
		wg.Go(func() {
			conn, st, err := probe.Dial(ctx, t, a)
			dialed[i] = &member{name: t.Endpoint, endpoint: t.Endpoint, conn: conn, before: look{status: st}}
			errs[i] = err
		})
	}
	wg.Wait()
	for i, m := range dialed {
		switch {
		case errs[i] != nil:
		case e.find(m.before.status.Header.GetMemberId()) != nil:
			m.conn.Close()
		default:
			m.certs = m.conn.Certificates()
			e.members = append(e.members, m)
		}
	}
	return errs
}

func (e *evidence) find(id uint64) *member {
	for _, m := range e.members {
		if m.before.status.Header.GetMemberId() == id {
			return m
		}
	}
	return nil
}

// voter picks the member for cluster-wide questions: one that has a leader and
// is not a learner, if there is one.
func (e *evidence) voter() *probe.Member {
	for _, m := range e.members {
		if st := m.before.status; st.Leader != 0 && !st.IsLearner {
			return m.conn
		}
	}
	return e.members[0].conn
}

func (e *evidence) each(f func(*member)) {
	var wg sync.WaitGroup
	for _, m := range e.members {
		wg.Go(func() { f(m) })
	}
	wg.Wait()
}

func (e *evidence) readMemberList(ctx context.Context, o Options) {
	conn := e.voter()
	list := ask(ctx, conn, func(ctx context.Context) (*clientv3.MemberListResponse, error) {
		return conn.MemberList(ctx, clientv3.WithSerializable())
	})
	if list.err != nil {
		e.clusterSize.err = list.err
		return
	}
	e.clusterSize.value = len(list.value.Members)
	var missing []probe.Target
	for _, listed := range list.value.Members {
		switch {
		case !o.Discover || e.find(listed.ID) != nil:
		case len(listed.ClientURLs) == 0:
			e.unreachable = append(e.unreachable, fmt.Errorf("member %x was added but has never started", listed.ID))
		case !slices.ContainsFunc(o.Targets, func(t probe.Target) bool { return t.Endpoint == listed.ClientURLs[0] }):
			missing = append(missing, probe.Target{Endpoint: listed.ClientURLs[0]})
		}
	}
	e.connect(ctx, missing, o.Access)
	for _, listed := range list.value.Members {
		if m := e.find(listed.ID); m != nil && listed.Name != "" {
			m.name = listed.Name
		}
	}
}

func (m *member) look(ctx context.Context) look {
	status, err := m.conn.Status(ctx)
	l := look{status: status}
	if err != nil {
		// It answered moments ago. Keep that status, marked with the failure.
		st := m.before.status
		l.status = &clientv3.StatusResponse{
			Header: st.Header, Version: st.Version, DbSize: st.DbSize, DbSizeInUse: st.DbSizeInUse,
			Errors: []string{"stopped answering: " + err.Error()},
		}
		l.metrics.err = err
		l.leases.err = err
		return l
	}
	l.metrics = ask(ctx, m.conn, m.conn.Metrics)
	if l.status.Leader == 0 {
		l.leases.err = errors.New("it has no leader")
	} else if !l.status.IsLearner {
		l.leases = listLeases(ctx, m.conn)
	}
	return l
}

func readAlarms(ctx context.Context, m *probe.Member) answer[[]*pb.AlarmMember] {
	return ask(ctx, m, func(ctx context.Context) ([]*pb.AlarmMember, error) {
		resp, err := m.AlarmList(ctx)
		return (*pb.AlarmResponse)(resp).GetAlarms(), err
	})
}

func everCompacted(ctx context.Context, m *probe.Member) answer[bool] {
	return ask(ctx, m, func(ctx context.Context) (bool, error) {
		_, err := m.Get(ctx, "health", clientv3.WithRev(1), clientv3.WithCountOnly(), clientv3.WithSerializable())
		if errors.Is(err, rpctypes.ErrCompacted) {
			return true, nil
		}
		return false, err
	})
}

// readHashes asks every member for its hash at a revision that all have
// reached. Hashes compare only between equal compaction points, so it tries
// again if a compaction got in between.
func (e *evidence) readHashes(ctx context.Context) {
	for range 3 {
		var revisions []int64
		for _, m := range e.members {
			if st, err := m.conn.Status(ctx); err == nil {
				revisions = append(revisions, st.Header.GetRevision())
			}
		}
		if len(revisions) == 0 {
			revisions = []int64{0}
		}
		revision := slices.Min(revisions)
		// Revision 0 means the newest. It is the only way to hash a store that
		// was compacted at its newest revision.
		request := &pb.HashKVRequest{Revision: revision}
		if slices.Max(revisions) == revision && e.members[0].hash.err != nil {
			request.Revision = 0
		}
		e.each(func(m *member) {
			m.hash = ask(ctx, m.conn, func(ctx context.Context) (hash, error) {
				resp, err := pb.NewMaintenanceClient(m.conn.ActiveConnection()).HashKV(ctx, request)
				h := hash{resp.GetHash(), request.Revision, resp.GetCompactRevision()}
				if request.Revision == 0 {
					h.revision = resp.GetHeader().GetRevision()
				}
				return h, rpctypes.Error(err)
			})
		})
		if !slices.ContainsFunc(e.members, func(m *member) bool {
			return errors.Is(m.hash.err, rpctypes.ErrCompacted) ||
				m.hash.err == nil && e.members[0].hash.err == nil && !m.hash.value.comparable(e.members[0].hash.value)
		}) {
			return
		}
	}
}

func (h hash) comparable(other hash) bool {
	return h.revision == other.revision && h.compacted == other.compacted
}

func clientCertificates(c *tls.Config) []*x509.Certificate {
	if c == nil || c.GetClientCertificate == nil {
		return nil
	}
	cert, err := c.GetClientCertificate(&tls.CertificateRequestInfo{})
	if err != nil || cert == nil || cert.Leaf == nil {
		return nil // the handshake reports an unreadable certificate
	}
	return []*x509.Certificate{cert.Leaf}
}
