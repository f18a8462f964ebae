package testbed

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
)

// Ports come from below the kernel's ephemeral range, so an outgoing connection
// cannot take one while its server is restarting. A test process locks whole
// blocks until it exits, and hands each port out once.
const (
	firstPort = 20000
	lastPort  = 32000
	blockSize = 100
)

var ports struct {
	sync.Mutex
	next, end int
	locks     []*os.File // kept reachable: a collected file would unlock
}

// Port returns a free loopback port that no other test will be given.
func Port(t testing.TB) int {
	t.Helper()
	ports.Lock()
	defer ports.Unlock()
	for {
		if ports.next == ports.end {
			must(t, lockPortBlock())
		}
		port := ports.next
		ports.next++
		if bindable(port) {
			return port
		}
	}
}

// Addr returns "127.0.0.1:port" for a new Port.
func Addr(t testing.TB) string {
	t.Helper()
	return fmt.Sprintf("127.0.0.1:%d", Port(t))
}

// URL returns "http://127.0.0.1:port" for a new Port.
func URL(t testing.TB) string {
	t.Helper()
	return "http://" + Addr(t)
}

func lockPortBlock() error {
	for start := max(firstPort, ports.end); start < lastPort; start += blockSize {
		lock, err := lockFile(fmt.Sprintf("ports.%d.lock", start), syscall.LOCK_EX|syscall.LOCK_NB)
		if errors.Is(err, syscall.EWOULDBLOCK) {
			continue
		}
		if err != nil {
			return err
		}
		ports.next = start
		ports.end = start + blockSize
		ports.locks = append(ports.locks, lock)
		return nil
	}
	return errors.New("all test ports are taken")
}

func bindable(port int) bool {
	// A child forked meanwhile would hold the probe open until it execs.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	listener, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port))
	return err == nil && listener.Close() == nil
}
