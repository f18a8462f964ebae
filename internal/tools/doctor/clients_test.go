package doctor

import (
	"errors"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/tools/probe"
	"github.com/tenure-db/tenure/internal/tools/top"
)

func TestClientDominatesOnlyWithMostOfALargeLoad(t *testing.T) {
	// Each of the three members gives the same answer.
	for name, c := range map[string]struct {
		client, total *adminpb.Usage
		err           error
		want          probe.Verdict
	}{
		"most of many bytes": {client: &adminpb.Usage{SentBytes: 200 << 20}, total: &adminpb.Usage{SentBytes: 300 << 20}, want: probe.Finding},
		"most of many calls": {client: &adminpb.Usage{Calls: 100_000}, total: &adminpb.Usage{Calls: 150_000}, want: probe.Finding},
		"all of few bytes":   {client: &adminpb.Usage{SentBytes: 100 << 20}, total: &adminpb.Usage{SentBytes: 100 << 20}, want: probe.OK},
		"a third of many":    {client: &adminpb.Usage{Calls: 1e6}, total: &adminpb.Usage{Calls: 3e6}, want: probe.OK},
		"not root":           {err: top.ErrNotRoot, want: probe.NotMeasured},
		"etcd":               {err: top.ErrNoAccounts, want: probe.Skipped},
		"no answer":          {err: errors.New("timeout"), want: probe.NotMeasured},
	} {
		e := healthy()
		for _, m := range e.members {
			clients := []*adminpb.ClientAccount{{Client: &adminpb.Identity{User: "lister"}, Usage: c.client}}
			m.accounts = answer[*adminpb.AccountsResponse]{&adminpb.AccountsResponse{Total: c.total, Clients: clients}, c.err}
		}
		var got Check
		judgeClients(e, &got)
		if got.Verdict != c.want || strings.Contains(got.Evidence[0], "lister") != (c.want == probe.Finding) {
			t.Errorf("%s: got %+v, want %s", name, got, c.want)
		}
	}
}
