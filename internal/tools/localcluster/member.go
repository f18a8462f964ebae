package localcluster

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
)

// Member is one server. One goroutine at a time may start, kill or pause it;
// any may ask about it.
type Member struct {
	Name      string
	ClientURL string
	PeerURL   string
	DataDir   string
	LogPath   string

	binary    string
	args, env []string
	process   atomic.Pointer[process]
}

type process struct {
	cmd  *exec.Cmd
	done chan struct{}
}

func (p *process) ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Start launches the member, after Kill on the data it had. It does not wait
// for it to serve; see [Cluster.WaitHealthy].
func (m *Member) Start() error {
	if p := m.process.Load(); p != nil && !p.ended() {
		return fmt.Errorf("member %s is already running", m.Name)
	}
	log, err := os.OpenFile(m.LogPath, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	p := &process{cmd: exec.Command(m.binary, m.args...), done: make(chan struct{})}
	p.cmd.Env, p.cmd.Stdout, p.cmd.Stderr = m.env, log, log
	p.cmd.SysProcAttr = childAttributes()

	started := make(chan error)
	go func() {
		defer close(p.done)
		// Linux sends the parent-death signal when the starting thread ends,
		// so that thread must last as long as the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := p.cmd.Start()
		started <- err
		if err == nil {
			_ = p.cmd.Wait() // Exited reports the status
		}
	}()
	if err := <-started; err != nil {
		return fmt.Errorf("starting member %s: %w", m.Name, err)
	}
	m.process.Store(p)
	return nil
}

// PID returns the ID of the member's latest process.
func (m *Member) PID() int { return m.process.Load().cmd.Process.Pid }

// Kill ends the member with SIGKILL, if it is running, and waits for it.
func (m *Member) Kill() {
	if p := m.process.Load(); p != nil {
		_ = p.cmd.Process.Kill() // fails only if it has ended already
		<-p.done
	}
}

// Pause freezes the member with SIGSTOP.
func (m *Member) Pause() error { return m.process.Load().cmd.Process.Signal(syscall.SIGSTOP) }

// Resume undoes Pause.
func (m *Member) Resume() error { return m.process.Load().cmd.Process.Signal(syscall.SIGCONT) }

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
