// Package join asks a running cluster to take in a member that has no data. It
// is a client of the public API, and so has the rights of its credentials and no
// others. The cluster decides whom the member replaces, and later promotes it.
//
// It keeps nothing on disk. A member that dies before it has stored its identity
// asks again, and takes the place of its own earlier attempt.
package join

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// connectTimeout moves on from a member that is itself still starting, and
	// so has bound its port but does not answer on it.
	connectTimeout = 3 * time.Second
	// callTimeout is above the time after which a member gives a request up.
	callTimeout = 30 * time.Second
	retryPause  = 500 * time.Millisecond
	logInterval = 10 * time.Second
)

// Options says whom to ask, and with which credentials.
type Options struct {
	// URLs are client URLs of the cluster. Any one that works is enough.
	URLs []string
	// Dial connects to one of them, with TLS if the URL asks for it.
	Dial func(ctx context.Context, url string) (net.Conn, error)
	// User is empty if the cluster has no auth, or if a certificate names the user.
	User, Password string
	Logger         *slog.Logger
}

// Admission is the place that a cluster has given to a member.
type Admission struct {
	ClusterID, MemberID uint64
	// Peers holds the peer URLs of the other members, by name or else by ID.
	Peers map[string][]string
}

// Ask tries until the cluster admits the member or refuses it for good. Whatever
// may pass is a reason to wait: an unreachable member, no quorum, another learner
// that is catching up, or a member of the same name that is not yet known to be down.
func Ask(ctx context.Context, o Options, self wire.JoinRequest) (Admission, error) {
	if len(o.URLs) == 0 {
		return Admission{}, errors.New("--join lists no member but this one")
	}
	request, _ := json.Marshal(self) // Strings and a number cannot fail.
	reports := make([]rate.Sometimes, len(o.URLs))
	for i := range reports {
		reports[i] = rate.Sometimes{First: 2, Interval: logInterval}
	}
	for {
		for i, url := range o.URLs {
			var response *pb.MemberAddResponse
			err := o.call(ctx, url, func(ctx context.Context, cluster pb.ClusterClient) (err error) {
				response, err = cluster.MemberAdd(metadata.AppendToOutgoingContext(ctx, wire.JoinKey, string(request)), &pb.MemberAddRequest{})
				return err
			})
			if err == nil {
				return admissionIn(response), nil
			}
			if ctx.Err() != nil {
				return Admission{}, ctx.Err()
			}
			if refusal := finalRefusal(err); refusal != "" {
				return Admission{}, fmt.Errorf("--join: %s refuses: %s", url, refusal)
			}
			reports[i].Do(func() {
				o.Logger.Info("waiting to join the cluster", "url", url, "cause", status.Convert(err).Message())
			})
		}
		select {
		case <-time.After(retryPause + rand.N(retryPause)):
		case <-ctx.Done():
			return Admission{}, ctx.Err()
		}
	}
}

// WasRemoved reports whether a cluster says that it no longer has a member. It asks
// once at each URL, and takes no answer for a no.
func WasRemoved(ctx context.Context, o Options, clusterID, memberID uint64) bool {
	for _, url := range o.URLs {
		var list *pb.MemberListResponse
		err := o.call(ctx, url, func(ctx context.Context, cluster pb.ClusterClient) (err error) {
			list, err = cluster.MemberList(ctx, &pb.MemberListRequest{Linearizable: true})
			return err
		})
		if err == nil && list.GetHeader().GetClusterId() == clusterID {
			return !slices.ContainsFunc(list.Members, func(m *pb.Member) bool { return m.ID == memberID })
		}
	}
	return false
}

// call connects to a member, logs in, and makes one request.
func (o *Options) call(ctx context.Context, url string, request func(context.Context, pb.ClusterClient) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	conn, err := grpc.NewClient("passthrough:///cluster",
		grpc.WithTransportCredentials(insecure.NewCredentials()), // Dial sets up TLS.
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return o.Dial(ctx, url) }),
		grpc.WithConnectParams(grpc.ConnectParams{MinConnectTimeout: connectTimeout, Backoff: backoff.DefaultConfig}))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()

	// A member without a leader then says so at once.
	ctx = metadata.AppendToOutgoingContext(ctx, rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader)
	if o.User != "" {
		login, err := pb.NewAuthClient(conn).Authenticate(ctx, &pb.AuthenticateRequest{Name: o.User, Password: o.Password})
		switch {
		case err == nil:
			ctx = metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, login.Token)
		case !errors.Is(err, rpctypes.ErrGRPCAuthNotEnabled):
			return err
		}
	}
	return request(ctx, pb.NewClusterClient(conn))
}

// finalRefusal explains an answer that no waiting will change, and is empty for any other.
func finalRefusal(err error) string {
	answer := status.Convert(err)
	switch {
	case errors.Is(err, rpctypes.ErrGRPCTooManyLearners), errors.Is(err, rpctypes.ErrGRPCNotSupportedForLearner),
		errors.Is(err, rpctypes.ErrGRPCAuthOldRevision):
		return ""
	case errors.Is(err, rpctypes.ErrGRPCMemberBadURLs):
		return "it runs etcd, or a release of Tenure that lacks --join"
	case errors.Is(err, rpctypes.ErrGRPCUserEmpty):
		return "auth is on; give --join-user and its password, or a certificate with --join-cert"
	case errors.Is(err, rpctypes.ErrGRPCUserNotFound):
		return "auth is on, and the certificate names no user; give --join-user and its password, or another certificate with --join-cert"
	case strings.HasPrefix(answer.Message(), "unknown service etcdserverpb."):
		return "it is no client URL; --join does not take peer URLs"
	case errors.Is(err, rpctypes.ErrGRPCPermissionDenied):
		return "permission denied; joining needs the root role, as `etcdctl member add` does"
	case errors.Is(err, rpctypes.ErrGRPCPeerURLExist):
		return "a member of another name has this one's peer URL; check --name and --initial-advertise-peer-urls"
	case answer.Code() == codes.InvalidArgument, answer.Code() == codes.FailedPrecondition:
		return answer.Message()
	}
	return ""
}

func admissionIn(response *pb.MemberAddResponse) Admission {
	a := Admission{ClusterID: response.GetHeader().GetClusterId(), MemberID: response.GetMember().GetID(), Peers: map[string][]string{}}
	for _, m := range response.Members {
		if m.ID != a.MemberID {
			a.Peers[cmp.Or(m.Name, fmt.Sprintf("%x", m.ID))] = m.PeerURLs
		}
	}
	return a
}
