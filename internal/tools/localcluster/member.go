package localcluster

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/tenure-db/tenure/internal/tools/network"
)

// Member is one server. One goroutine at a time may start, kill or pause it;
// any may ask about it.
type Member struct {
	Place
	LogPath string
	// Wrapper is a command line that runs the server, such as SlowSyncs returns.
	// It takes effect at the next Start.
	Wrapper []string

	command, env []string
	host         *network.Host // set with Options.Proxy
	process      atomic.Pointer[Process]
}

// Place is what a server must be told to take its place in a cluster.
type Place struct {
	Name, DataDir      string
	ClientURL, PeerURL string
	// ListenPeerURL differs from PeerURL behind a proxy.
	ListenPeerURL  string
	InitialCluster string
}

// Flags spells a place as etcd's flags.
func (p Place) Flags() []string {
	return []string{
		"--name=" + p.Name,
		"--data-dir=" + p.DataDir,
		"--listen-client-urls=" + p.ClientURL,
		"--advertise-client-urls=" + p.ClientURL,
		"--listen-peer-urls=" + p.ListenPeerURL,
		"--initial-advertise-peer-urls=" + p.PeerURL,
		"--initial-cluster=" + p.InitialCluster,
	}
}

// Start launches the member, after Kill on the data it had. It does not wait
// for it to serve; see [Cluster.WaitHealthy].
func (m *Member) Start() error {
	if p := m.process.Load(); p != nil && p.Running() {
		return fmt.Errorf("member %s is already running", m.Name)
	}
	line := slices.Concat(m.Wrapper, m.command)
	cmd := Command(line[0], line[1:]...)
	cmd.Env = append(cmd.Env, m.env...)
	// The terminal's Ctrl-C must not reach a member, so that its owner can take last measurements.
	cmd.SysProcAttr.Setpgid = true
	p, err := Launch(cmd, m.LogPath)
	if err != nil {
		return fmt.Errorf("starting member %s: %w", m.Name, err)
	}
	m.process.Store(p)
	if m.host != nil {
		m.host.SetPID(p.PID())
	}
	return nil
}

// PID returns the ID of the member's latest process.
func (m *Member) PID() int { return m.process.Load().PID() }

// Kill ends the member with SIGKILL, if it is running, and waits for it.
func (m *Member) Kill() {
	if p := m.process.Load(); p != nil {
		p.Kill()
	}
}

// Pause freezes the member with SIGSTOP.
func (m *Member) Pause() error { return m.process.Load().Signal(syscall.SIGSTOP) }

// Resume undoes Pause.
func (m *Member) Resume() error { return m.process.Load().Signal(syscall.SIGCONT) }

// DiskBytes returns the total size of the files in the data directory.
func (m *Member) DiskBytes() int64 {
	var total int64
	// A live server deletes files during the walk, so errors are expected.
	_ = filepath.WalkDir(m.DataDir, func(_ string, d fs.DirEntry, err error) error {
		if err == nil && d.Type().IsRegular() {
			if info, err := d.Info(); err == nil {
				total += info.Size()
			}
		}
		return nil
	})
	return total
}

// logTail returns the end of the log, for an error message.
func (m *Member) logTail() string {
	const tailBytes = 1500
	f, err := os.Open(m.LogPath)
	if err != nil {
		return err.Error()
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err.Error()
	}
	tail := make([]byte, tailBytes)
	n, _ := f.ReadAt(tail, max(0, info.Size()-tailBytes)) // a short log gives io.EOF
	return strings.TrimSpace(string(tail[:n]))
}
