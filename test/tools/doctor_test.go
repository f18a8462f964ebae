package tools

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/tools/doctor"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

func lasting(days int) func(*x509.Certificate) {
	return func(cert *x509.Certificate) { cert.NotAfter = time.Now().AddDate(0, 0, days) }
}

func TestDoctorFindsNothingOnAHealthyClusterAndOnlyReads(t *testing.T) {
	t.Parallel()
	c := testbed.New(t, testbed.Options{Size: 3, TLS: true, Flags: []string{"--bcrypt-cost=4"}})
	c.ClientCert = c.CA.Issue("client", lasting(365))
	for _, m := range c.Members {
		m.Cert = c.CA.Issue(m.Name, lasting(365))
	}
	c.Start()
	ctx, client := testbed.Context(t), c.Client()
	for i := range 20 {
		must(client.Put(ctx, fmt.Sprint("/app/pods/ns/", i), "top-secret"))(t)
	}
	must(client.Grant(ctx, 600))(t)
	must(client.UserAdd(ctx, "root", "hunter2"))(t)
	must(client.UserGrantRole(ctx, "root", "root"))(t)
	must(client.AuthEnable(ctx))(t)
	c.Username, c.Password = "root", "hunter2"

	p := launch(t, []string{
		"ETCDCTL_ENDPOINTS=" + c.Endpoints()[0], "ETCDCTL_USER=root:hunter2", "ETCDCTL_CACERT=" + c.CA.File,
		"ETCDCTL_CERT=" + c.ClientCert.CertFile, "ETCDCTL_KEY=" + c.ClientCert.KeyFile,
	}, "doctor", "--cluster", "--dial-timeout=30s", "--command-timeout=60s", "-w", "json")
	report, exit := outcome[doctor.Report](t, p)

	for _, check := range report.Checks {
		// A busy test machine may really have slow fsyncs, and elections to match.
		environmental := check.Verdict == probe.Finding && (check.Name == "fsync" || check.Name == "leader changes")
		if check.Verdict != probe.OK && !environmental {
			t.Errorf("%+v", check)
		}
	}
	if exit != report.Verdict.ExitCode() || len(report.Members) != 3 {
		t.Errorf("exit %d for %s, with %d members", exit, report.Verdict, len(report.Members))
	}
	if top := report.Prefixes.Top; len(top) != 1 || top[0].Prefix != "/app/pods/" || top[0].Keys != 20 {
		t.Errorf("prefixes: %+v", report.Prefixes)
	}
	if strings.Contains(p.Log(), "top-secret") || strings.Contains(p.Log(), "hunter2") {
		t.Error("the output has a value or the password")
	}
	if revision := must(c.Client().Get(ctx, "any"))(t).Header.Revision; revision != 21 {
		t.Errorf("the revision moved to %d", revision)
	}
}

func TestDoctorShowsALearnerOfAClusterWithPasswords(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 1, Flags: []string{"--bcrypt-cost=4"}})
	ctx, client := testbed.Context(t), c.Client()
	must(client.UserAdd(ctx, "root", "hunter2"))(t)
	must(client.UserGrantRole(ctx, "root", "root"))(t)
	learner := c.NewMember()
	must(client.MemberAddAsLearner(ctx, []string{learner.PeerURL}))(t)
	learner.Start()
	must(client.AuthEnable(ctx))(t)

	p := launch(t, nil, "doctor", "--cluster", "--endpoints="+c.Endpoints()[0], "--user=root:hunter2", "--dial-timeout=30s", "-w", "json")
	report, _ := outcome[doctor.Report](t, p)
	if len(report.Members) != 2 || !report.Members[1].Learner || report.Members[1].Format == 0 {
		t.Errorf("members: %+v\nchecks: %+v", report.Members, report.Checks)
	}
}

func TestDoctorFindsWhatIsWrongWithTenureAndEtcdAlike(t *testing.T) {
	t.Parallel()
	for name, program := range map[string]func(testing.TB) string{"tenure": testbed.Tenure, "etcd": testbed.Etcd} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := testbed.New(t, testbed.Options{Program: program(t), Size: 1, TLS: true, Flags: []string{"--quota-backend-bytes=25000000"}})
			c.ClientCert, c.Members[0].Cert = c.CA.Issue("client", lasting(365)), c.CA.Issue("server", lasting(2))
			c.Start()
			neglect(t, c.Members[0])

			want := []string{"members", "alarms", "compaction", "quota", "snapshots", "watchers", "certificates"}
			flags := append(c.EtcdctlFlags(c.Endpoints()[0], "https://"+testbed.Addr(t)), "--dial-timeout=5s", "-w", "json")
			testbed.Eventually(t, "every finding", func() error {
				report, exit := outcome[doctor.Report](t, launch(t, nil, append([]string{"doctor"}, flags...)...))
				var missed []error
				for _, check := range report.Checks {
					if slices.Contains(want, check.Name) && (check.Verdict != probe.Finding || exit != 1) {
						missed = append(missed, fmt.Errorf("exit %d, %+v", exit, check))
					}
				}
				return errors.Join(missed...)
			})
		})
	}
}

// neglect takes snapshots in a hurry, leaves a watch unread, and writes with no
// compaction until the quota refuses.
func neglect(t *testing.T, m *testbed.Member) {
	ctx, client := testbed.Context(t), m.Client()
	for range 5 {
		snapshot := must(client.SnapshotWithVersion(ctx))(t).Snapshot
		must(io.Copy(io.Discard, snapshot))(t)
		must(0, snapshot.Close())(t)
	}
	watch := must(pb.NewWatchClient(m.Conn()).Watch(ctx))(t)
	create := &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("k")}}
	must(0, watch.Send(&pb.WatchRequest{RequestUnion: create}))(t)
	must(watch.Recv())(t)

	value := strings.Repeat("v", 1024)
	var wg sync.WaitGroup
	for range 100 {
		wg.Go(func() {
			for range 101 {
				if _, err := client.Put(ctx, "k", value); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	var err error
	for value = strings.Repeat("v", 512<<10); err == nil; {
		_, err = client.Put(ctx, "big", value)
	}
}
