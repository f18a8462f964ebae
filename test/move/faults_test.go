package move_test

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/test/workload"
)

var everyFault = flag.Bool("every-fault", false, "kill each victim at each step of a cutover, and not just at one")

// cutover is one that is under way, between three members a side.
type cutover struct {
	etcd, tenure *testbed.Cluster
	link         *link
	command      *testbed.Process
}

func killLeader(c *testbed.Cluster) (undo func()) {
	leader := c.Leader()
	leader.Kill()
	return leader.Launch
}

var victims = []struct {
	name string
	// usualStep is the one that is tried without -every-fault.
	usualStep step
	kill      func(cutover) (undo func())
}{
	{"the command", fencing, func(c cutover) func() { c.command.Kill(); return func() {} }},
	{"Tenure's leader", fenced, func(c cutover) func() { return killLeader(c.tenure) }},
	{"etcd's leader", draining, func(c cutover) func() { return killLeader(c.etcd) }},
	{"the link", deciding, func(c cutover) func() { c.link.cut(); return c.link.mend }},
}

func TestHistoryAcrossBothClustersIsCleanWhoeverDiesInACutover(t *testing.T) {
	t.Parallel()
	for _, victim := range victims {
		t.Run(victim.name, func(t *testing.T) {
			t.Parallel()
			for _, s := range steps {
				if *everyFault || s == victim.usualStep {
					t.Run(string(s), func(t *testing.T) { cutOverThrough(t, s, victim.kill) })
				}
			}
		})
	}
}

// cutOverThrough has clients use both clusters all the way. Those on etcd go on
// writing, renewing and watching there after the switch.
func cutOverThrough(t *testing.T, s step, kill func(cutover) func()) {
	c := cutover{etcd: startEtcd(t, 3)}
	c.link = newLink(t, c.etcd)
	w := workload.Start(t, c.etcd)
	c.tenure = c.etcd.StartFollower(3, "--follow="+strings.Join(c.link.urls, ","))
	w.Use(c.tenure, c.etcd.Members...)
	w.AwaitService(t)
	wantText(t, c.tenure.MustMove("status"), "agree at revision")

	w.UseWithStragglers(c.tenure, c.etcd.Members...)
	c.runTo(t, s)
	undo := kill(c)
	close(c.link.resumed)
	time.Sleep(rand.N(time.Second))
	undo()
	c.command.Wait()

	if !c.awaitOutcome(t) {
		w.AwaitService(t)
		testbed.Eventually(t, "another cutover", func() error {
			_, err := c.tenure.Move("cutover", "--ignore-stragglers")
			return err
		})
	}
	w.AwaitService(t)
	testbed.Eventually(t, "the hashes to agree at etcd's last revision", func() error {
		status, err := c.tenure.Move("status")
		if err == nil && !strings.Contains(status, "agree at revision") {
			return errors.New(status)
		}
		return err
	})
	w.Use(c.tenure)
	w.Check(t, c.tenure)
}

// runTo starts cutovers until one reaches a step. On a busy machine some time out before it.
func (c *cutover) runTo(t *testing.T, s step) {
	c.link.stopNextAt(s)
	c.command = c.tenure.LaunchMove("cutover", "--ignore-stragglers")
	testbed.Eventually(t, "the cutover to reach the step", func() error {
		said := c.command.Log()
		select {
		case <-c.link.stopped:
			return nil
		default:
		}
		if strings.Contains(said, "changed nothing") {
			c.link.forget()
			c.command = c.tenure.LaunchMove("cutover", "--ignore-stragglers")
		}
		return fmt.Errorf("the command said %q", said)
	})
}

// awaitOutcome wants all of the cutover to have happened, or none of it.
func (c *cutover) awaitOutcome(t *testing.T) (tookOver bool) {
	var status string
	testbed.Eventually(t, "the cutover to be decided", func() (err error) {
		status, err = c.tenure.Move("status", "--skip-hash")
		if err == nil && (strings.Contains(status, "in progress") || strings.Contains(status, "no quorum")) {
			return errors.New(status)
		}
		return err
	})
	tookOver = strings.Contains(status, "guarding")
	said := c.command.Log()
	t.Logf("took over: %v; the command said: %s", tookOver, said)
	if tookOver && strings.Contains(said, "changed nothing") || !tookOver && strings.Contains(said, "has taken over") {
		t.Fatalf("the command's word is not the outcome:\n%s", status)
	}
	direct := pb.NewKVClient(c.etcd.Members[0].Conn())
	testbed.Eventually(t, fmt.Sprint("etcd to be fenced: ", tookOver), func() error {
		_, err := direct.Put(testbed.Context(t), &pb.PutRequest{Key: []byte("direct")})
		switch {
		case tookOver && err == nil:
			t.Fatal("both clusters take writes")
		case tookOver && errors.Is(err, rpctypes.ErrGRPCCorrupt):
			return nil
		}
		return err
	})
	return tookOver
}
