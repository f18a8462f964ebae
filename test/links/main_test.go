// Package links_test runs real members over links that are thin, one-way, proxied
// or out of date.
package links_test

import (
	"context"
	"flag"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var (
	program = flag.String("program", "", "the server to run in place of this Tenure, for comparison")
	timed   = flag.Bool("timed", false, "run for longer, and check times as well; needs the machine to itself")
)

func TestMain(m *testing.M) {
	// These tests mostly wait.
	if err := flag.Set("test.parallel", "4"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// patient keeps a busy machine from causing an election.
var patient = []string{"--heartbeat-interval=100", "--election-timeout=5000"}

// inParallel lets a test share the machine, unless times are checked.
func inParallel(t *testing.T) {
	if !*timed {
		t.Parallel()
	}
}

// layOut begins a test with a cluster of three that has yet to start.
func layOut(t *testing.T, options testbed.Options) *testbed.Cluster {
	inParallel(t)
	options.Size = 3
	options.Program = *program
	return testbed.New(t, options)
}

// wantService writes through each member, and reads that through the next.
func wantService(t *testing.T, members ...*testbed.Member) {
	t.Helper()
	for i, m := range members {
		writer, reader := m.Client(), members[(i+1)%len(members)].Client()
		var revision int64
		testbed.Eventually(t, "a write through "+m.Name, func() error {
			put, err := writer.Put(testbed.Context(t), "by", m.Name)
			if err == nil {
				revision = put.Header.Revision
			}
			return err
		})
		got, err := reader.Get(testbed.Context(t), "by")
		check(t, err)
		if got.Header.Revision < revision {
			t.Fatalf("revision %d was written, and %d read", revision, got.Header.Revision)
		}
	}
}

func hostOf(url string) string {
	_, host, _ := strings.Cut(url, "://")
	return host
}

// relay is a TCP proxy that can be stopped and started, like a process.
type relay struct {
	t               *testing.T
	address, target string
	stop            func()
}

// behindRelay moves a member that has not started behind a relay.
func behindRelay(t *testing.T, m *testbed.Member) *relay {
	r := &relay{t: t, address: testbed.Addr(t), target: hostOf(m.PeerURL)}
	m.PeerURL = "http://" + r.address
	r.start()
	t.Cleanup(func() { r.stop() })
	return r
}

func (r *relay) start() {
	listener, err := net.Listen("tcp", r.address)
	check(r.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	r.stop = func() {
		_ = listener.Close()
		cancel()
		running.Wait()
	}
	running.Go(func() {
		for {
			in, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { r.carry(ctx, in) })
		}
	})
}

func (r *relay) carry(ctx context.Context, in net.Conn) {
	defer func() { _ = in.Close() }()
	out, err := net.Dial("tcp", r.target)
	if err != nil {
		return
	}
	defer func() { _ = out.Close() }()
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	for _, pair := range [][2]net.Conn{{in, out}, {out, in}} {
		go func() {
			_, _ = io.Copy(pair[0], pair[1])
			hangUp()
		}()
	}
	<-ctx.Done()
}

// percentile returns the value that the given share of a list does not exceed.
func percentile[T ~int64](values []T, share float64) T {
	return slices.Sorted(slices.Values(values))[int(share*float64(len(values)-1))]
}
