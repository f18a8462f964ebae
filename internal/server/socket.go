package server

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tenure-db/tenure/internal/server/config"
)

// socket is a bound address. One that is listed with both schemes takes both
// clear text and TLS, which lets clients move to TLS one at a time.
type socket struct {
	net.Listener
	plain, secure bool
}

func isSecure(u url.URL) bool { return u.Scheme == "https" || u.Scheme == "unixs" }

// socketAddress returns the arguments of net.Listen and net.Dial for u.
func socketAddress(u url.URL) (kind, address string) {
	if strings.HasPrefix(u.Scheme, "unix") {
		return "unix", u.Host + u.Path
	}
	return "tcp", u.Host
}

// listen binds all of urls or none.
func listen(ctx context.Context, urls []url.URL, cfg *config.Config) ([]*socket, error) {
	var sockets []*socket
	byAddress := map[string]*socket{}
	for _, u := range urls {
		kind, address := socketAddress(u)
		s := byAddress[kind+address]
		if s == nil {
			listener, err := bind(ctx, kind, address, cfg.ReusePort)
			if err != nil {
				closeSockets(sockets)
				return nil, err
			}
			s = &socket{Listener: listener}
			byAddress[kind+address] = s
			sockets = append(sockets, s)
		}
		s.secure = s.secure || isSecure(u)
		s.plain = s.plain || !isSecure(u)
	}
	return sockets, nil
}

// bind needs no option for SO_REUSEADDR: Go always sets it.
func bind(ctx context.Context, kind, address string, reusePort bool) (net.Listener, error) {
	var options net.ListenConfig
	if kind == "unix" {
		removeDeadSocket(ctx, address)
	} else if reusePort {
		options.Control = func(_, _ string, raw syscall.RawConn) error {
			var optionErr error
			err := raw.Control(func(fd uintptr) {
				optionErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
			})
			return errors.Join(err, optionErr)
		}
	}
	return options.Listen(ctx, kind, address)
}

// removeDeadSocket clears what a killed server left at path. It leaves a live
// socket, or a file of any other kind, for the bind to fail on.
func removeDeadSocket(ctx context.Context, path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path)
	}
}

func closeSockets(sockets []*socket) {
	for _, s := range sockets {
		_ = s.Close() // closing twice is the only way to fail
	}
}

// firstIP returns the first address that one of urls gives in figures, or nil.
// Like etcd it passes over loopback, from which no other machine is in reach.
func firstIP(urls []string) net.Addr {
	for _, raw := range urls {
		_, hostPort, _ := strings.Cut(raw, "://")
		at, err := netip.ParseAddrPort(hostPort)
		if err == nil && !at.Addr().IsLoopback() && !at.Addr().IsUnspecified() {
			return net.TCPAddrFromAddrPort(netip.AddrPortFrom(at.Addr(), 0))
		}
	}
	return nil
}
