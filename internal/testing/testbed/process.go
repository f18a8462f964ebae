package testbed

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/tools/localcluster"
)

const logTailLines = 40

var crashReport = regexp.MustCompile(`(?m)^(panic: |fatal error: |WARNING: DATA RACE)`)

// Process is a program running in the background. Its methods fail the test, so
// call them from the test's own goroutine.
type Process struct {
	t       testing.TB
	cmd     *exec.Cmd
	logPath string
	child   *localcluster.Process
}

// Command prepares a program to run without the caller's etcd or proxy settings,
// which could point it at a real cluster.
func Command(path string, args ...string) *exec.Cmd { return localcluster.Command(path, args...) }

// Run runs a program to its end and returns its standard output and error
// together. The error is non-nil if the exit code was not zero.
func Run(t testing.TB, path string, args ...string) (string, error) {
	t.Helper()
	return Launch(t, Command(path, args...)).Output()
}

// Launch starts cmd, which should come from Command, and kills it when the test
// ends. Unless cmd.Dir is set it runs in a temporary directory.
func Launch(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	dir := t.TempDir()
	p := &Process{t: t, cmd: cmd, logPath: filepath.Join(dir, "output.log")}
	if cmd.Dir == "" {
		cmd.Dir = dir
	}
	var err error
	p.child, err = localcluster.Launch(cmd, p.logPath)
	must(t, err)
	t.Cleanup(p.finish)
	return p
}

func (p *Process) finish() {
	p.Kill()
	log := p.Log()
	if at := crashReport.FindStringIndex(log); at != nil {
		p.t.Errorf("%s crashed:\n%.6000s", p.cmd, log[at[0]:])
	} else if p.t.Failed() {
		lines := strings.Split(log, "\n")
		p.t.Logf("%.160s\n%s", p.cmd, strings.Join(lines[max(0, len(lines)-logTailLines):], "\n"))
	}
}

// PID returns the process ID.
func (p *Process) PID() int { return p.child.PID() }

// Log returns all that the process has written to standard output and error.
func (p *Process) Log() string {
	p.t.Helper()
	log, err := os.ReadFile(p.logPath)
	must(p.t, err)
	return string(log)
}

// WaitLog waits until Log contains text. It fails at once if the process exits first.
func (p *Process) WaitLog(text string) {
	p.t.Helper()
	p.await("the output "+text, func(context.Context) error {
		if !strings.Contains(p.Log(), text) {
			return errors.New("not printed")
		}
		return nil
	})
}

// await is Eventually for a condition that cannot come true once p has exited.
func (p *Process) await(what string, check func(context.Context) error) {
	p.t.Helper()
	Eventually(p.t, what, func() error {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		running := p.Running()
		err := check(ctx)
		if err != nil && !running {
			p.t.Fatalf("%s ended (%v) while waiting for %s: %v", p.cmd.Path, p.cmd.ProcessState, what, err)
		}
		return err
	})
}

// Running reports whether the process has yet to exit. A paused one is running.
func (p *Process) Running() bool { return p.child.Running() }

// Wait waits for the process to exit and returns its code, or -1 if a signal ended it.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.child.Exited():
	case <-time.After(Patience):
		p.t.Fatalf("%s did not exit", p.cmd)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Output waits for the process to exit and returns its Log, with an error if it failed.
func (p *Process) Output() (string, error) {
	p.t.Helper()
	if p.Wait() != 0 {
		return p.Log(), &exec.ExitError{ProcessState: p.cmd.ProcessState}
	}
	return p.Log(), nil
}

// Signal sends a signal, unless the process has exited. Any goroutine may call it.
func (p *Process) Signal(signal syscall.Signal) {
	if err := p.child.Signal(signal); err != nil {
		p.t.Errorf("signal %s: %v", p.cmd.Path, err)
	}
}

// Kill sends SIGKILL and waits for the exit.
func (p *Process) Kill() { p.child.Kill() }

// Stop sends SIGTERM and returns the exit code.
func (p *Process) Stop() int {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait()
}

// Pause freezes the process with SIGSTOP.
func (p *Process) Pause() { p.Signal(syscall.SIGSTOP) }

// Resume undoes Pause.
func (p *Process) Resume() { p.Signal(syscall.SIGCONT) }
