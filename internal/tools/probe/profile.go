package probe

import (
	"context"
	"fmt"
	"io"
	"math"
	"time"
)

// CPUProfile profiles the member for d, rounded up to seconds, which must fit in its Timeout.
func (m *Member) CPUProfile(ctx context.Context, d time.Duration) ([]byte, error) {
	return fetch(ctx, m, fmt.Sprintf("/debug/pprof/profile?seconds=%.0f", math.Ceil(d.Seconds())), io.ReadAll)
}
