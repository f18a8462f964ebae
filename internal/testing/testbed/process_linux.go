package testbed

import (
	"fmt"
	"os"
	"strings"
)

// AnonymousBytes returns the resident memory of the process that no file backs.
func (p *Process) AnonymousBytes() int64 {
	p.t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	must(p.t, err)
	_, rest, _ := strings.Cut(string(status), "RssAnon:")
	var kib int64
	_, err = fmt.Sscan(rest, &kib)
	must(p.t, err)
	return kib << 10
}
