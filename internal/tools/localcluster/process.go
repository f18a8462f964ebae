package localcluster

import (
	"errors"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
)

// Process is a program running in the background. Any goroutine may use it.
type Process struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

// Command prepares a program to run without the caller's settings for a server,
// for etcdctl or for proxies. An exported ETCD_CONFIG_FILE would otherwise
// point a throwaway member at real data.
func Command(path string, args ...string) *exec.Cmd {
	cmd := exec.Command(path, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(strings.ToUpper(variable), "=")
		return strings.HasPrefix(name, "ETCD") || strings.HasPrefix(name, "TENURE_") || strings.HasSuffix(name, "_PROXY")
	})
	cmd.SysProcAttr = dieWithParent()
	return cmd
}

// Launch starts cmd, and appends its standard output and error to a file.
func Launch(cmd *exec.Cmd, logPath string) (*Process, error) {
	log, err := os.OpenFile(logPath, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout = log
	cmd.Stderr = log

	p := &Process{cmd: cmd, exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		defer close(p.exited)
		// Linux sends the parent-death signal when the starting thread ends,
		// so that thread must last as long as the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // The outcome is read from ProcessState.
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// PID returns the process ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Exited returns a channel that is closed once the command's ProcessState is set.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Running reports whether the process has yet to exit. A paused one is running.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// Signal sends a signal, unless the process has exited.
func (p *Process) Signal(signal syscall.Signal) error {
	if err := p.cmd.Process.Signal(signal); !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return nil
}

// Kill sends SIGKILL and waits for the exit.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // It fails only if the process has ended already.
	<-p.exited
}
