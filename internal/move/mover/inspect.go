package mover

import (
	"bufio"
	"context"
	"errors"
	"math"
	"net/http"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/move"
)

// etcdDefaultQuota is the quota of an etcd that was given none.
const etcdDefaultQuota = 2 << 30

func (l *link) Inspect(ctx context.Context) (condition move.Condition, err error) {
	err = l.use(ctx, func(c *conn) error {
		condition, err = c.inspect(ctx)
		return err
	})
	return condition, err
}

func (c *conn) inspect(ctx context.Context) (condition move.Condition, err error) {
	condition.Header, err = c.read(ctx)
	if err != nil {
		return condition, err
	}
	maintenance := pb.NewMaintenanceClient(c)
	member, err := maintenance.Status(ctx, &pb.StatusRequest{})
	if err != nil {
		return condition, err
	}
	condition.Index = member.RaftIndex
	condition.Bytes = member.DbSize
	alarms, err := maintenance.Alarm(ctx, &pb.AlarmRequest{Action: pb.AlarmRequest_GET})
	if err != nil {
		return condition, err
	}
	condition.Alarms = alarms.Alarms
	condition.Server, err = c.identify(ctx, member.Version)
	condition.Version = "etcd " + member.Version
	if err != nil || condition.Server == move.Etcd {
		return condition, err
	}
	condition.Version = "Tenure"
	if condition.Server == move.EarlyTenure {
		return condition, nil
	}
	moving, err := adminpb.NewMoveClient(c).Status(ctx, &adminpb.MoveStatusRequest{})
	if moving.GetStale() {
		return condition, rpctypes.ErrGRPCNoLeader
	}
	condition.FrozenBy = moving.GetFrozenBy()
	return condition, err
}

// identify finds out what the member runs. Every release of Tenure reports etcd
// 3.7's version, but names itself in refusing to validate a downgrade.
func (c *conn) identify(ctx context.Context, version string) (move.Server, error) {
	if known := c.server.Load(); known != nil {
		return *known, nil
	}
	server := move.Tenure
	_, err := adminpb.NewMoveClient(c).Status(ctx, &adminpb.MoveStatusRequest{})
	if status.Code(err) == codes.Unimplemented {
		server = move.Etcd
		err = nil
	}
	if server == move.Etcd && strings.HasPrefix(version, "3.7.") {
		_, refusal := pb.NewMaintenanceClient(c).Downgrade(ctx, &pb.DowngradeRequest{Action: pb.DowngradeRequest_VALIDATE})
		switch text := status.Convert(refusal).Message(); {
		case strings.Contains(text, "Tenure"):
			server = move.EarlyTenure
		case !errors.Is(refusal, rpctypes.ErrGRPCWrongDowngradeVersionFormat):
			err = refusal
		}
	}
	if err == nil {
		c.server.Store(&server)
	}
	return server, err
}

// QuotaBytes reads the metrics of an etcd before 3.6, whose status has no quota. If
// they are not served on the client URL, it goes by the default.
func (l *link) QuotaBytes(ctx context.Context) (quota int64, err error) {
	err = l.use(ctx, func(c *conn) error {
		member, err := pb.NewMaintenanceClient(c).Status(ctx, &pb.StatusRequest{})
		if err != nil {
			return err
		}
		quota = member.DbSizeQuota
		if quota == 0 {
			quota = l.quotaFromMetrics(ctx, c.Endpoint)
		}
		if quota == 0 && member.DbSize <= etcdDefaultQuota {
			quota = etcdDefaultQuota
		}
		if quota <= 0 {
			quota = math.MaxInt64
		}
		return nil
	})
	return quota, err
}

// quotaFromMetrics returns zero if it cannot tell.
func (l *link) quotaFromMetrics(ctx context.Context, endpoint string) int64 {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, endpoint+"/metrics", nil)
	if err != nil {
		return 0
	}
	transport := &http.Transport{TLSClientConfig: l.config.TLS, DisableKeepAlives: true}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return 0
	}
	defer func() { _ = response.Body.Close() }()
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		if value, found := strings.CutPrefix(lines.Text(), "etcd_server_quota_backend_bytes "); found {
			quota, _ := strconv.ParseFloat(value, 64)
			return int64(quota)
		}
	}
	return 0
}
