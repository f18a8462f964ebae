package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/procfs"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sys/unix"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// usage is what all members have used since they started.
type usage struct {
	cpu       time.Duration
	diskBytes uint64
}

func (r *run) used() (usage, error) {
	cpu, errCPU := r.cpu()
	diskBytes, errDisk := r.written()
	return usage{cpu: cpu, diskBytes: diskBytes}, errors.Join(errCPU, errDisk)
}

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
		now = max(now, status.VmRSS)
		peak = max(peak, status.VmHWM)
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

// observe connects to a member, to read its profiles.
func (r *run) observe(ctx context.Context, member int) (*probe.Member, error) {
	access := probe.Access{Client: clientv3.Config{TLS: r.tls}, Timeout: r.duration + patience}
	m, _, err := probe.Dial(ctx, probe.Target{Endpoint: r.cluster.Members[member].ClientURL}, access)
	return m, err
}

// heaps returns each member's live heap after a collection.
func (r *run) heaps(ctx context.Context) ([]float64, error) {
	sizes := make([]float64, len(r.cluster.Members))
	for i := range sizes {
		m, err := r.observe(ctx, i)
		if err != nil {
			return nil, err
		}
		heap, err := m.Heap(ctx, func() {})
		m.Close()
		if err != nil {
			return nil, err
		}
		sizes[i] = heap.LiveBytes
	}
	return sizes, nil
}

// saveProfiles profiles every member's CPU for the run's duration.
func (r *run) saveProfiles(ctx context.Context) error {
	leader, err := r.cluster.Leader(ctx)
	if err := errors.Join(err, os.MkdirAll(r.profileDir, 0o755)); err != nil {
		return err
	}
	members := len(r.cluster.Members)
	return forEach(ctx, members, members, func(ctx context.Context, _, i int) error {
		m, err := r.observe(ctx, (leader+i)%members)
		if err != nil {
			return err
		}
		defer m.Close()
		profile, err := m.CPUProfile(ctx, r.duration)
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
