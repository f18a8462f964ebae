package network

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// shrinkBuffers gives a proxy's socket a small receive buffer and Ethernet's
// segment size, from which Linux sizes the other end's send buffer. With
// loopback's own sizes, many megabytes would queue ahead of a thin line.
func shrinkBuffers(_, _ string, socket syscall.RawConn) error {
	var optionErr error
	err := socket.Control(func(fd uintptr) {
		optionErr = errors.Join(
			syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, 64<<10),
			syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG, packetBytes),
		)
	})
	return errors.Join(err, optionErr)
}

// dialedBy returns a test of whether a process holds the loopback connection from
// one port to another. The table of sockets is slow to read, so it is read once.
func dialedBy(from, to int) func(pid int) bool {
	table, _ := os.ReadFile("/proc/net/tcp")
	local := fmt.Sprintf(":%04X", from)
	remote := fmt.Sprintf(":%04X", to)
	sockets := map[string]bool{}
	for line := range strings.Lines(string(table)) {
		const inode = 9
		if f := strings.Fields(line); len(f) > inode && strings.HasSuffix(f[1], local) && strings.HasSuffix(f[2], remote) {
			sockets["socket:["+f[inode]+"]"] = true
		}
	}
	return func(pid int) bool {
		descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
		for _, descriptor := range descriptors {
			if target, _ := os.Readlink(descriptor); sockets[target] {
				return true
			}
		}
		return false
	}
}
