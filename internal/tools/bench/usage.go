package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// cpu returns the processor time that all members have used.
func (r *run) cpu() (total time.Duration, err error) {
	for _, m := range r.cluster.Members {
		// The clock that clock_getcpuclockid names. /proc counts only in 10 ms ticks.
		const scheduled = 2
		var used unix.Timespec
		if err := unix.ClockGettime(int32(^m.PID()<<3|scheduled), &used); err != nil {
			return 0, fmt.Errorf("reading the CPU time of %s: %w", m.Name, err)
		}
		total += time.Duration(used.Nano())
	}
	return total, nil
}

// ownCPU returns the processor time that the load generator has used.
func ownCPU() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // Every process has this clock.
	return time.Duration(used.Nano())
}

// memory returns the largest resident size among the members, now and at its peak.
func (r *run) memory() (now, peak uint64, err error) {
	for _, m := range r.cluster.Members {
		proc, err := procfs.NewProc(m.PID())
		if err != nil {
			return 0, 0, err
		}
		status, err := proc.NewStatus()
		if err != nil {
			return 0, 0, err
		}
		now, peak = max(now, status.VmRSS), max(peak, status.VmHWM)
	}
	return now, peak, nil
}

// written returns the bytes that all members have sent to storage.
func (r *run) written() (total uint64, err error) {
	for _, m := range r.cluster.Members {
		proc, err := procfs.NewProc(m.PID())
		if err != nil {
			return 0, err
		}
		counts, err := proc.IO()
		if err != nil {
			return 0, err
		}
		total += counts.WriteBytes
	}
	return total, nil
}

// heaps returns each member's live heap after a collection.
func (r *run) heaps(ctx context.Context) ([]int64, error) {
	sizes := make([]int64, len(r.cluster.Members))
	for i := range sizes {
		profile, err := r.pprof(ctx, i, "heap?gc=1&debug=1")
		if err != nil {
			return nil, err
		}
		_, rest, _ := strings.Cut(string(profile), "# HeapAlloc = ")
		if _, err := fmt.Sscan(rest, &sizes[i]); err != nil {
			return nil, fmt.Errorf("finding HeapAlloc in a heap profile: %w", err)
		}
	}
	return sizes, nil
}

// saveProfiles profiles every member's CPU for the run's duration.
func (r *run) saveProfiles(ctx context.Context) error {
	leader, err := r.leader(ctx)
	if err = errors.Join(err, os.MkdirAll(r.profileDir, 0o755)); err != nil {
		return err
	}
	members := len(r.cluster.Members)
	return forEach(ctx, members, members, func(ctx context.Context, _, i int) error {
		profile, err := r.pprof(ctx, (leader+i)%members, fmt.Sprintf("profile?seconds=%.0f", math.Ceil(r.duration.Seconds())))
		if err != nil {
			return err
		}
		role := "leader"
		if i > 0 {
			role = fmt.Sprint("follower", i)
		}
		return os.WriteFile(filepath.Join(r.profileDir, r.label+"-"+role+".prof"), profile, 0o644)
	})
}

func (r *run) pprof(ctx context.Context, member int, query string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, r.duration+patience)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.cluster.Members[member].ClientURL+"/debug/pprof/"+query, nil)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{TLSClientConfig: r.tls.Clone(), DisableKeepAlives: true}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", req.URL, resp.Status)
	}
	return io.ReadAll(resp.Body)
}
