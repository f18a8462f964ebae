package top

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// Report is what a cluster has lately served.
type Report struct {
	Time time.Time `json:"time"`
	// Seconds is the longest time that any member's accounts cover.
	Seconds  float64    `json:"seconds"`
	Members  []Member   `json:"members"`
	Total    Usage      `json:"total"`
	Clients  []Client   `json:"clients"`
	Prefixes []Account  `json:"prefixes"`
	Methods  []Account  `json:"methods"`
	Slowest  []SlowCall `json:"slowest"`
}

// Member is one member's part of the total, or the reason why it is missing.
type Member struct {
	Name    string `json:"name"`
	ID      string `json:"id"`
	Problem string `json:"problem,omitempty"`
	Usage   *Usage `json:"usage,omitempty"`
}

// Usage is described by adminpb.Usage.
type Usage struct {
	Calls         int64   `json:"calls"`
	ReceivedBytes int64   `json:"received_bytes"`
	SentBytes     int64   `json:"sent_bytes"`
	Seconds       float64 `json:"seconds"`
	Refusals      int64   `json:"refusals"`
	Watchers      int64   `json:"watchers"`
	Leases        int64   `json:"leases"`
	// The rates allow for the members' accounts covering different times.
	CallsPerSecond float64 `json:"calls_per_second"`
	BytesPerSecond float64 `json:"bytes_per_second"`
}

// Bytes returns the traffic in both directions.
func (u Usage) Bytes() int64 { return u.ReceivedBytes + u.SentBytes }

// Identity is described by share.Identity.
type Identity struct {
	User        string `json:"user"`
	Certificate string `json:"certificate"`
	Address     string `json:"address"`
	Agent       string `json:"agent"`
}

// String names a client by all but its agent.
func (id Identity) String() string {
	name := cmp.Or(id.User, id.Certificate)
	if id.Certificate != "" && id.Certificate != name {
		name += " (" + id.Certificate + ")"
	}
	if name == "" {
		return cmp.Or(id.Address, "(unknown)")
	}
	if id.Address == "" {
		return name
	}
	return name + " at " + id.Address
}

// Client is described by adminpb.ClientAccount.
type Client struct {
	Identity
	Usage
	Connection string `json:"connection"`
	// Each of these two is empty unless it is known to have most of the client's traffic.
	Method string `json:"method"`
	Prefix string `json:"prefix"`
}

// Details says what a client calls itself, what it mainly does, and where to find it.
func (c Client) Details() string {
	details := cmp.Or(c.Agent, "no user agent")
	if c.Method != "" {
		details += "; mainly " + c.Method
	}
	if c.Prefix != "" {
		details += "; mainly on " + prefixText(c.Prefix)
	}
	if c.Connection != "" {
		details += "; seen at " + c.Connection
	}
	return details
}

// Account is the usage of a prefix or a method.
type Account struct {
	Name string `json:"name"`
	Usage
}

// SlowCall is one of the slowest calls.
type SlowCall struct {
	Ended     time.Time `json:"ended"`
	Seconds   float64   `json:"seconds"`
	Member    string    `json:"member"`
	Client    Identity  `json:"client"`
	Method    string    `json:"method"`
	Key       string    `json:"key"`
	SentBytes int64     `json:"sent_bytes"`
	Code      string    `json:"code"`
}

// Verdict is OK if every member gave its accounts.
func (r *Report) Verdict() probe.Verdict {
	if slices.ContainsFunc(r.Members, func(m Member) bool { return m.Problem != "" }) {
		return probe.NotMeasured
	}
	return probe.OK
}

// Order says how heavy an account is, given the total.
type Order func(u, total Usage) float64

// byLoad gives calls, bytes and time the same weight.
func byLoad(u, total Usage) float64 {
	return float64(u.Calls)/float64(max(total.Calls, 1)) + float64(u.Bytes())/float64(max(total.Bytes(), 1)) + u.Seconds/max(total.Seconds, 1e-9)
}

// OrderNames lists what ParseOrder accepts.
const OrderNames = "load, calls, bytes, time, refusals, watchers or leases"

var orders = map[string]Order{
	"load":     byLoad,
	"calls":    func(u, _ Usage) float64 { return float64(u.Calls) },
	"bytes":    func(u, _ Usage) float64 { return float64(u.Bytes()) },
	"time":     func(u, _ Usage) float64 { return u.Seconds },
	"refusals": func(u, _ Usage) float64 { return float64(u.Refusals) },
	"watchers": func(u, _ Usage) float64 { return float64(u.Watchers) },
	"leases":   func(u, _ Usage) float64 { return float64(u.Leases) },
}

// ParseOrder returns the order with a name.
func ParseOrder(name string) (Order, error) {
	order, ok := orders[name]
	if !ok {
		return nil, fmt.Errorf("cannot sort by %q: choose %s", name, OrderNames)
	}
	return order, nil
}

// Sort puts the heaviest accounts first. Equals keep their order.
func (r *Report) Sort(by Order) {
	heavierFirst := func(a, b Usage) int { return cmp.Compare(by(b, r.Total), by(a, r.Total)) }
	slices.SortStableFunc(r.Clients, func(a, b Client) int { return heavierFirst(a.Usage, b.Usage) })
	for _, accounts := range [][]Account{r.Prefixes, r.Methods} {
		slices.SortStableFunc(accounts, func(a, b Account) int { return heavierFirst(a.Usage, b.Usage) })
	}
}

// First returns the report with at most so many rows in each of its lists.
func (r *Report) First(rows int) *Report {
	cut := *r
	cut.Clients = r.Clients[:min(rows, len(r.Clients))]
	cut.Prefixes = r.Prefixes[:min(rows, len(r.Prefixes))]
	cut.Methods = r.Methods[:min(rows, len(r.Methods))]
	cut.Slowest = r.Slowest[:min(rows, len(r.Slowest))]
	return &cut
}
