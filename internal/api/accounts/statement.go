package accounts

import (
	"time"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/share"
)

// Statement is the accounts of a stretch of time. One goroutine uses it.
type Statement struct {
	window time.Duration
	sum    *ledger
}

// Add records watchers or leases. They are counted for each statement anew, so
// the book needs no account for every client that holds one.
func (s *Statement) Add(e *Entry) { s.sum.add(e, accountOf(e.Client), Prefix(e.Key)) }

// Proto returns the totals and the heaviest accounts, in no order.
func (s *Statement) Proto() *adminpb.AccountsResponse {
	p := s.sum.copy(0)
	p.keepHeaviest()
	response := &adminpb.AccountsResponse{
		WindowNanos: int64(s.window), Total: p.total.proto(),
		Prefixes: namedAccounts(p.prefixes), Methods: namedAccounts(p.methods),
	}
	for _, r := range p.clients {
		response.Clients = append(response.Clients, &adminpb.ClientAccount{
			Client: identityProto(r.key), Usage: r.usage.proto(), Traffic: r.usage.traffic(),
			Connection: r.connection.value, Method: r.method.proto(), Prefix: r.prefix.proto(),
		})
	}
	for _, call := range p.slowest {
		response.Slowest = append(response.Slowest, &adminpb.SlowCall{
			EndedUnixNanos: call.ended.UnixNano(), Nanos: call.nanos, Client: identityProto(call.client),
			Method: call.method, Key: call.key, SentBytes: call.sentBytes, Code: call.code.String(),
		})
	}
	return response
}

func namedAccounts(rows []row[string]) []*adminpb.NamedAccount {
	accounts := make([]*adminpb.NamedAccount, len(rows))
	for i, r := range rows {
		accounts[i] = &adminpb.NamedAccount{Name: r.key, Usage: r.usage.proto()}
	}
	return accounts
}

func (u *Usage) proto() *adminpb.Usage {
	return &adminpb.Usage{
		Calls: u.Calls, ReceivedBytes: u.ReceivedBytes, SentBytes: u.SentBytes, Nanos: u.Nanos,
		Refusals: u.Refusals, Watchers: u.Watchers, Leases: u.Leases,
	}
}

func (m *majority) proto() *adminpb.Part { return &adminpb.Part{Name: m.value, Traffic: m.weight} }

func identityProto(id share.Identity) *adminpb.Identity {
	return &adminpb.Identity{User: id.User, Certificate: id.Certificate, Address: id.Address, Agent: id.Agent}
}
