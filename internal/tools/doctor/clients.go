package doctor

import (
	"context"
	"errors"
	"time"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/tools/probe"
	"github.com/tenure-db/tenure/internal/tools/top"
)

// A client dominates if it has most of the bytes or calls of the last minute, and
// at least these. A share alone would blame the only client of an idle cluster.
const (
	clientWindow    = time.Minute
	dominatingBytes = 512 << 20
	dominatingCalls = 300_000
)

const clientsAdvice = "Run `tenure top` to see what it asks for. If that is not its normal work, stop it; a client that lists again and again should watch instead."

func readAccounts(ctx context.Context, m *probe.Member) answer[*adminpb.AccountsResponse] {
	accounts, err := top.Ask(ctx, m, &adminpb.AccountsRequest{WindowNanos: int64(clientWindow)})
	return answer[*adminpb.AccountsResponse]{accounts, err}
}

func judgeClients(e *evidence, c *Check) {
	var answers []top.Answer
	for _, m := range e.members {
		switch err := m.accounts.err; {
		case errors.Is(err, top.ErrNoAccounts):
			c.note(probe.Skipped, "%v", err)
		case errors.Is(err, top.ErrNotRoot):
			c.note(probe.NotMeasured, "%v", err)
		case err != nil:
			c.note(probe.NotMeasured, "no accounts from %s: %v", m.name, err)
		default:
			answers = append(answers, top.Answer{Name: m.name, Accounts: m.accounts.value})
		}
	}
	if len(answers) == 0 {
		return
	}
	r := top.Sum(answers)
	for _, client := range r.Clients {
		if dominates(client.Bytes(), r.Total.Bytes(), dominatingBytes) || dominates(client.Calls, r.Total.Calls, dominatingCalls) {
			c.note(probe.Finding, "%s made %d of %d calls, with %s of %s, in the last %.0f s: %s", client.Identity,
				client.Calls, r.Total.Calls, probe.Bytes(float64(client.Bytes())), probe.Bytes(float64(r.Total.Bytes())), r.Seconds, client.Details())
		}
	}
	c.note(probe.OK, "no client dominates the %d calls and %s of the last %.0f s", r.Total.Calls, probe.Bytes(float64(r.Total.Bytes())), r.Seconds)
}

func dominates(used, total, least int64) bool { return used >= least && 2*used > total }
