package localcluster

import (
	"fmt"
	"os"
	"os/exec"
	"time"
)

// SlowSyncs returns the start of a command line that runs a Go program with
// each fsync and fdatasync delayed. Threads wait side by side, and the program
// keeps the process ID that was started. It needs strace, and so Linux.
func SlowSyncs(delay time.Duration) ([]string, error) {
	strace, err := exec.LookPath("strace")
	if err != nil {
		return nil, fmt.Errorf("slowing a disk needs strace: %w", err)
	}
	return []string{
		strace, "-D", "-f", "--seccomp-bpf", "-qq", "-o", os.DevNull,
		// Until a thread has made one traced call, strace stops it at every call.
		// Each thread of a Go program calls sigaltstack as it starts.
		"-e", "trace=fdatasync,fsync,sigaltstack",
		"-e", fmt.Sprintf("inject=fdatasync,fsync:delay_enter=%d", delay.Microseconds()),
	}, nil
}
