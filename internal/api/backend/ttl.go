package backend

import (
	"context"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/wire"
)

// A Put, Txn or LeaseGrant asks for a TTL in its metadata, and is told the ID of
// its lease in the response's. Other calls ignore the metadata, so that one
// context can serve a write and the reads and renewals that go with it.
const (
	ttlMetadata   = "tenure-ttl"
	leaseMetadata = "tenure-lease"

	minTTL = 50 * time.Millisecond
	maxTTL = lease.MaxTTL * time.Second
)

type ttlKey struct{}

// WithRequestedTTL returns a context whose write has the TTL that the call's
// metadata asks for, if it asks for one.
func (b *Backend) WithRequestedTTL(ctx context.Context) (context.Context, error) {
	values := Metadata(ctx)[ttlMetadata]
	if len(values) == 0 {
		return ctx, nil
	}
	for _, other := range values[1:] {
		if other != values[0] {
			return nil, status.Errorf(codes.InvalidArgument, "tenure: %s is given as both %.40q and %.40q", ttlMetadata, values[0], other)
		}
	}
	ttl, err := parseTTL(values[0])
	if err != nil {
		return nil, err
	}
	// Rounding down would end the lease early.
	micros := (ttl + time.Microsecond - 1).Microseconds()
	return context.WithValue(ctx, ttlKey{}, wire.TTL{Micros: micros, Lease: b.lastLeaseID.Add(1)}), nil
}

func requestedTTL(ctx context.Context) wire.TTL {
	ttl, _ := ctx.Value(ttlKey{}).(wire.TTL)
	return ttl
}

func parseTTL(text string) (time.Duration, error) {
	duration := text
	if strings.Trim(text, "0123456789.") == "" {
		duration += "s"
	}
	ttl, err := time.ParseDuration(duration)
	if err != nil || ttl < minTTL || ttl > maxTTL {
		return 0, status.Errorf(codes.InvalidArgument,
			"tenure: %s is %.40q; give a duration such as 300ms, or a number of seconds, from %v to %d seconds", ttlMetadata, text, minTTL, lease.MaxTTL)
	}
	return ttl, nil
}

// announceLease names the lease that a call's TTL got, in decimal, as JSON does.
func announceLease(ctx context.Context, id int64) {
	// This fails only if the call has ended, and then nobody is left to tell.
	_ = grpc.SetHeader(ctx, metadata.MD{leaseMetadata: {strconv.FormatInt(id, 10)}})
}
