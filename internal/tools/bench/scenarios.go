package bench

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// A Scenario is one thing to measure.
type Scenario struct {
	Name, Group, About string

	measure func(*run, context.Context) ([]figure, error)
	// members, rounds and duration are defaults that Options may replace.
	members  []int
	rounds   int
	duration time.Duration
	// faults means that the scenario needs a quorum without the leader.
	faults bool
	tls    bool
	// proxy means that it shapes the links between members.
	proxy bool
	flags []string
	// env is added to each member's environment.
	env []string
}

// Workloads is the group of scenarios that report a rate, latencies and CPU.
const Workloads = "workloads"

func workload(name, about string, measure func(*run, context.Context) ([]figure, error)) Scenario {
	return Scenario{Name: name, Group: Workloads, About: about, measure: measure, members: []int{1, 3}, rounds: 3, duration: 5 * time.Second}
}

// sustained makes a workload last long enough to pay for the store's merges.
func sustained(s Scenario) Scenario {
	s.duration = 20 * time.Second
	return s
}

// Scenarios lists all that can be measured.
func Scenarios() []Scenario {
	putTLS := workload("put-tls", "The same as put, with mutual TLS between clients and members", (*run).put)
	putTLS.tls = true
	one := []int{1}
	three := []int{3}
	listed := []Scenario{
		sustained(workload("put", "Overwrite 100,000 keys with 256 B; 256 clients", (*run).put)),
		putTLS,
		workload("put-ttl", "The same as put, each with a TTL of 300 ms; on etcd, a grant of 2 s and a put", putWithTTL("300ms")),
		workload("put-ttl-long", "The same with a TTL of an hour, so that no lease ends", putWithTTL("1h")),
		sustained(workload("txn", "Compare and swap to 2 KB; 256 clients", (*run).compareAndSwap)),
		workload("put-one", "Put 256 B; one client, on the leader", (*run).putAlone),
		workload("get-one", "Linearizable get; one client, on the leader", (*run).getAlone),
		workload("get", "Linearizable get; 256 clients", (*run).get),
		workload("list", "Pages of 500 through 100,000 keys at one revision; 16 clients", (*run).list),
		workload("list-writes", "The same as list, during 1,000 puts a second", (*run).listDuringWrites),
		workload("watch", "Deliveries of 256 B to 1,000 watchers of one prefix, ten a stream", (*run).watch),
		workload("grant-revoke", "Grant a lease and revoke it; 256 clients", (*run).grantAndRevoke),
		sustained(workload("lock", "Grant a 5 s lease, lock a unique name, unlock; 64 clients", (*run).lock)),
		workload("keepalive", "Renew a lease; 256 streams", (*run).keepAlive),

		{Name: "large", Group: "scale", About: "Gets and pages from 400,000 values of 4 KiB, written in random order, and from a fiftieth of them",
			measure: (*run).large, members: one, rounds: 3, duration: 5 * time.Second, flags: []string{largeQuotaFlag}},
		{Name: "million", Group: "scale", About: "1,000,000 keys of 256 B: memory, restart after SIGKILL, cost of a page",
			measure: largeStore(1e6, 256), members: one, rounds: 1},
		{Name: "ten-million", Group: "scale", About: "The same for 10,000,000 keys of 1 KiB; needs 30 GB of disk",
			measure: largeStore(1e7, 1024), members: one, rounds: 1, flags: []string{largeQuotaFlag}},
		{Name: "leases", Group: "scale", About: "Keep 100,000 leases of 10 s alive for five minutes",
			measure: (*run).holdLeases, members: three, rounds: 1, duration: 5 * time.Minute, flags: []string{pprofFlag}},
		{Name: "idle", Group: "scale", About: "CPU and disk writes with no clients and no leases",
			measure: (*run).idle, members: []int{1, 3}, rounds: 1, duration: 10 * time.Second},

		{Name: "twenty-gb", Group: "huge", About: "20 GB in 2 GiB of memory: serve, restart, compact half away, fill a new member; needs 35 GB of disk",
			measure: (*run).huge, members: one, rounds: 1, duration: 20 * time.Second, flags: []string{largeQuotaFlag}, env: []string{hugeMemoryLimit}},

		{Name: "expiry-rest", Group: "expiry", About: "Lateness of 100 leases on a quiet cluster",
			measure: (*run).expiryAtRest, members: three, rounds: 1},
		{Name: "expiry-burst", Group: "expiry", About: "Lateness of 20,000 leases due in one second",
			measure: (*run).expiryInBurst, members: three, rounds: 1},
		{Name: "expiry-moves", Group: "expiry", About: "Lateness of 5 s leases while leadership moves every 2 s, for at most 20 s",
			measure: (*run).expiryDuringMoves, members: three, rounds: 1, duration: 20 * time.Second, faults: true},
		{Name: "expiry-kills", Group: "expiry", About: "The same while the leader is killed every 2 s",
			measure: (*run).expiryDuringKills, members: three, rounds: 1, duration: 20 * time.Second, faults: true},
		{Name: "expiry-restart", Group: "expiry", About: "Lateness of 5 s leases when all members are killed and restarted",
			measure: (*run).expiryAcrossRestart, members: three, rounds: 1},
		{Name: "expiry-pause", Group: "expiry", About: "Whether renewed 4 s leases go early when the leader is paused for 5 s",
			measure: (*run).expiryAcrossPause, members: three, rounds: 1, faults: true},

		{Name: "snapshots", Group: "operations", About: "200 snapshots of 50,000 keys of 1 KiB, during 1,000 puts and a compaction a second",
			measure: (*run).snapshots, members: one, rounds: 1, duration: 15 * time.Second},
		{Name: "failover", Group: "operations", About: "Time from killing the leader until writes succeed, and until those in flight are answered",
			measure: (*run).failover, members: three, rounds: 3, faults: true},

		{Name: "kube", Group: "kubernetes", About: "Create, update, watch and list 50,000 objects of 4 KiB through a real API server; needs kube-apiserver",
			measure: (*run).kube, members: one, rounds: 1, tls: true},

		{Name: "overload", Group: "overload", About: "Writes of 256 KiB at five times what syncs of 300 ms allow, for five minutes; needs strace",
			measure: (*run).overload, members: one, rounds: 1, duration: 5 * time.Minute, flags: overloadFlags},
	}
	return slices.Concat(listed, conditionScenarios(), neighbourScenarios())
}

// Select finds scenarios by name or by group. "all" stands for every one.
func Select(names []string) ([]Scenario, error) {
	var chosen []Scenario
	for _, name := range names {
		found := slices.DeleteFunc(Scenarios(), func(s Scenario) bool { return name != s.Name && name != s.Group && name != "all" })
		if len(found) == 0 {
			return nil, fmt.Errorf("there is no scenario or group called %q; --help lists them", name)
		}
		for _, s := range found {
			if !slices.ContainsFunc(chosen, func(c Scenario) bool { return c.Name == s.Name }) {
				chosen = append(chosen, s)
			}
		}
	}
	return chosen, nil
}

// sizes returns those of the wanted sizes that the scenario can run on, or
// its own if there are none.
func (s Scenario) sizes(wanted []int) []int {
	wanted = slices.DeleteFunc(slices.Clone(wanted), func(n int) bool { return s.faults && n < 3 })
	if len(wanted) == 0 {
		return s.members
	}
	return wanted
}
