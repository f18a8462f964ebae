package top

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// Answer is one member's accounts, or the reason for none.
type Answer struct {
	Name     string
	ID       uint64
	Accounts *adminpb.AccountsResponse
	Err      error
}

// summing is a report in the making.
type summing struct {
	Report
	clients           map[Identity]*clientSum
	prefixes, methods map[string]Usage
}

// clientSum is a client's account in the making.
type clientSum struct {
	Client
	// traffic is what it has had with all members, and busiest the most with one.
	traffic, busiest  int64
	methods, prefixes parts
}

// parts has the traffic that is known to have gone to some methods or prefixes.
type parts map[string]int64

// most returns the name that has more than half of all the traffic, if one has.
func (p parts) most(all int64) string {
	for name, traffic := range p {
		if 2*traffic > all {
			return probe.Printable(name)
		}
	}
	return ""
}

// Sum adds up the members' accounts, and sorts them by load.
func Sum(answers []Answer) *Report {
	s := &summing{
		Report:  Report{Time: time.Now(), Clients: []Client{}, Slowest: []SlowCall{}},
		clients: map[Identity]*clientSum{}, prefixes: map[string]Usage{}, methods: map[string]Usage{},
	}
	for _, a := range answers {
		s.add(a)
	}
	r := &s.Report
	for _, c := range s.clients {
		c.Method = c.methods.most(c.traffic)
		c.Prefix = c.prefixes.most(c.traffic)
		r.Clients = append(r.Clients, c.Client)
	}
	// Sorting by name first keeps equals from changing places between reports.
	slices.SortFunc(r.Clients, func(a, b Client) int {
		return cmp.Or(cmp.Compare(a.String(), b.String()), cmp.Compare(a.Agent, b.Agent))
	})
	r.Prefixes = byName(s.prefixes)
	r.Methods = byName(s.methods)
	r.Sort(byLoad)
	slices.SortFunc(r.Slowest, func(a, b SlowCall) int { return cmp.Compare(b.Seconds, a.Seconds) })
	return r
}

func (s *summing) add(a Answer) {
	id := fmt.Sprintf("%x", a.ID)
	m := Member{Name: cmp.Or(probe.Printable(a.Name), id), ID: id}
	if a.Err != nil {
		m.Problem = probe.Printable(a.Err.Error())
		s.Members = append(s.Members, m)
		return
	}
	seconds := time.Duration(max(a.Accounts.GetWindowNanos(), 1)).Seconds()
	s.Seconds = max(s.Seconds, seconds)
	m.Usage = new(Usage{}.plus(a.Accounts.GetTotal(), seconds))
	m.Usage.Leases = 0 // They are the cluster's, whichever member counted them.
	s.Members = append(s.Members, m)
	s.Total = s.Total.plus(a.Accounts.GetTotal(), seconds)
	for _, account := range a.Accounts.GetClients() {
		s.addClient(account, seconds)
	}
	for _, account := range a.Accounts.GetPrefixes() {
		s.prefixes[account.Name] = s.prefixes[account.Name].plus(account.Usage, seconds)
	}
	for _, account := range a.Accounts.GetMethods() {
		s.methods[account.Name] = s.methods[account.Name].plus(account.Usage, seconds)
	}
	for _, call := range a.Accounts.GetSlowest() {
		s.Slowest = append(s.Slowest, SlowCall{
			Ended: time.Unix(0, call.EndedUnixNanos), Seconds: time.Duration(call.Nanos).Seconds(), Member: m.Name,
			Client: identityOf(call.Client), Method: probe.Printable(call.Method), Key: probe.Printable(call.Key),
			SentBytes: call.SentBytes, Code: probe.Printable(call.Code),
		})
	}
}

// addClient takes a client's connection from the member that it uses most.
func (s *summing) addClient(account *adminpb.ClientAccount, seconds float64) {
	id := identityOf(account.Client)
	c := s.clients[id]
	if c == nil {
		c = &clientSum{Client: Client{Identity: id}, methods: parts{}, prefixes: parts{}}
		s.clients[id] = c
	}
	c.Usage = c.plus(account.Usage, seconds)
	c.traffic += account.Traffic
	c.methods[account.Method.GetName()] += account.Method.GetTraffic()
	c.prefixes[account.Prefix.GetName()] += account.Prefix.GetTraffic()
	if account.Traffic > c.busiest {
		c.busiest = account.Traffic
		c.Connection = probe.Printable(account.Connection)
	}
}

// plus adds one member's usage over some seconds.
func (u Usage) plus(more *adminpb.Usage, seconds float64) Usage {
	u.Calls += more.GetCalls()
	u.ReceivedBytes += more.GetReceivedBytes()
	u.SentBytes += more.GetSentBytes()
	u.Seconds += time.Duration(more.GetNanos()).Seconds()
	u.Refusals += more.GetRefusals()
	u.Watchers += more.GetWatchers()
	u.Leases += more.GetLeases()
	u.CallsPerSecond += float64(more.GetCalls()) / seconds
	u.BytesPerSecond += float64(more.GetReceivedBytes()+more.GetSentBytes()) / seconds
	return u
}

func identityOf(id *adminpb.Identity) Identity {
	return Identity{
		User: probe.Printable(id.GetUser()), Certificate: probe.Printable(id.GetCertificate()),
		Address: probe.Printable(id.GetAddress()), Agent: probe.Printable(id.GetAgent()),
	}
}

func byName(usages map[string]Usage) []Account {
	accounts := make([]Account, 0, len(usages))
	for _, name := range slices.Sorted(maps.Keys(usages)) {
		accounts = append(accounts, Account{Name: probe.Printable(name), Usage: usages[name]})
	}
	return accounts
}
