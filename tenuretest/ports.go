package tenuretest

import (
	"fmt"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// reserveURL returns the URL of a loopback port that stays this test's own until
// it ends, whether or not a member listens on it.
//
// The port is held by a socket that is bound and never listens. The kernel gives
// a bound port to nobody who asks for a free one, and refuses connections to it.
// A member can still listen there, because both sockets set SO_REUSEPORT.
func reserveURL(t testing.TB) string {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatalf("tenuretest: reserve a port: %v", err)
		}
	}
	socket, err := newSocket()
	check(err)
	t.Cleanup(func() { _ = unix.Close(socket) })
	check(unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1))
	check(unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	bound, err := unix.Getsockname(socket)
	check(err)
	return fmt.Sprintf("http://127.0.0.1:%d", bound.(*unix.SockaddrInet4).Port)
}

// newSocket returns a TCP socket that no child process inherits.
func newSocket() (int, error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	if err == nil {
		unix.CloseOnExec(socket)
	}
	return socket, err
}
