package inspect

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// The states of a lease.
const (
	Live    = "live"
	Expired = "expired"
	Revoked = "revoked"
)

// Lease is what is known of one lease. What is not on record is left out.
type Lease struct {
	ID    string  `json:"id"`
	State string  `json:"state"`
	TTL   float64 `json:"ttl_seconds"`
	// Left is the time that it has now, or had at its end. It is negative once due.
	Left    float64  `json:"left_seconds"`
	Granted *Act     `json:"granted,omitempty"`
	Renewed *Act     `json:"renewed,omitempty"`
	Closest *Closest `json:"closest,omitempty"`
	Ended   *Act     `json:"ended,omitempty"`
	// Keys are the first of its KeyCount keys. If it has ended, Revision deleted them.
	KeyCount int64   `json:"key_count"`
	Keys     []Bytes `json:"keys,omitempty"`
	Revision int64   `json:"revision,omitempty"`
}

// Act is a grant, a renewal or an end.
type Act struct {
	Time time.Time `json:"time"`
	// Member is the name of the member that took the request, or else its ID.
	Member string  `json:"member,omitempty"`
	Client *Client `json:"client,omitempty"`
}

// Closest describes the renewal that came with the least time left.
type Closest struct {
	Time time.Time `json:"time"`
	Left float64   `json:"left_seconds"`
}

// Client is who made a request. The agent is only what it calls itself.
type Client struct {
	User        string `json:"user,omitempty"`
	Certificate string `json:"certificate,omitempty"`
	Address     string `json:"address,omitempty"`
	Agent       string `json:"agent,omitempty"`
	// Summary has them all in one line.
	Summary string `json:"summary"`
}

func leaseOf(s *adminpb.LeaseStory) Lease {
	l := Lease{
		ID: FormatID(s.GetId()), State: Live, TTL: seconds(s.GetTtlMicros()), Left: seconds(s.GetLeftMicros()),
		Granted: actOf(s.GetGranted()), Renewed: actOf(s.GetRenewed()), Ended: actOf(s.GetEnded()), KeyCount: s.GetKeyCount(),
	}
	if s.GetExpired() {
		l.State = Expired
	} else if l.Ended != nil {
		l.State = Revoked
	}
	if l.KeyCount > 0 {
		l.Revision = s.GetRevision()
	}
	if l.Renewed != nil {
		l.Closest = &Closest{Time: timeOf(s.GetLeastUnixMillis()), Left: seconds(s.GetLeastMicros())}
	}
	for _, key := range s.GetKeys() {
		l.Keys = append(l.Keys, BytesOf(key))
	}
	return l
}

func seconds(micros int64) float64 { return float64(micros) / 1e6 }

func actOf(a *adminpb.LeaseAct) *Act {
	if a == nil {
		return nil
	}
	act := &Act{Time: timeOf(a.UnixMillis), Member: probe.Printable(a.MemberName), Client: clientOf(a.Client)}
	if act.Member == "" && a.MemberId != 0 {
		act.Member = fmt.Sprintf("%x", a.MemberId)
	}
	return act
}

func clientOf(id *adminpb.Identity) *Client {
	if id == nil {
		return nil
	}
	c := &Client{
		User: probe.Printable(id.User), Certificate: probe.Printable(id.Certificate),
		Address: probe.Printable(id.Address), Agent: probe.Printable(id.Agent),
	}
	var parts []string
	if c.User != "" {
		parts = append(parts, "user "+c.User)
	}
	if c.Certificate != "" && c.Certificate != c.User {
		parts = append(parts, "certificate "+c.Certificate)
	}
	if c.Address != "" {
		parts = append(parts, c.Address)
	}
	c.Summary = strings.Join(parts, ", ")
	if c.Agent != "" {
		c.Summary = strings.TrimSpace(c.Summary + " (" + c.Agent + ")")
	}
	return c
}

// LeaseQuery selects leases.
type LeaseQuery struct {
	// Ended asks for those that ended, latest first, instead of the live ones by ID.
	Ended bool
	// From is an earlier list's Next, or empty.
	From  []byte
	Limit int64
}

// LeaseList is some of Total leases, each with its first key.
type LeaseList struct {
	Header
	Ended  bool    `json:"ended"`
	Leases []Lease `json:"leases"`
	Total  int64   `json:"total"`
	// Next is set if the limit cut the list short.
	Next []byte `json:"next,omitempty"`
}

// Leases lists leases.
func (src Source) Leases(ctx context.Context, q LeaseQuery) (*LeaseList, error) {
	s := &session{Source: src}
	list := &LeaseList{Ended: q.Ended, Leases: []Lease{}, Next: q.From}
	// Leases that end between two pages push earlier ones on to the next.
	seen := map[string]bool{}
	for {
		request := &adminpb.ListLeasesRequest{Serializable: s.Leaderless, Ended: q.Ended, From: list.Next, Limit: q.Limit - int64(len(list.Leases))}
		page, err := ask(ctx, s, leasesService.ListLeases, request)
		if err != nil {
			return nil, err
		}
		for _, story := range page.Leases {
			if name := fmt.Sprint(story.Id, story.Ended.GetUnixMillis(), story.Revision); !seen[name] {
				seen[name] = true
				list.Leases = append(list.Leases, leaseOf(story))
			}
		}
		list.Header = s.header
		list.Total = page.Total
		list.Next = page.Next
		if len(list.Next) == 0 || int64(len(list.Leases)) >= q.Limit {
			return list, nil
		}
	}
}

// LeaseReport is all that is known of one ID.
type LeaseReport struct {
	Header
	ID string `json:"id"`
	// Lease is the latest lease with that ID, or nil if none is known.
	Lease *Lease `json:"lease"`
	// Earlier are those that had the ID before it, latest first.
	Earlier []Lease `json:"earlier,omitempty"`
}

// Lease reports on a lease, live or ended, with up to keyLimit of its keys.
func (src Source) Lease(ctx context.Context, id, keyLimit int64) (*LeaseReport, error) {
	s := &session{Source: src}
	request := &adminpb.InspectLeaseRequest{Serializable: s.Leaderless, Id: id, KeyLimit: keyLimit}
	first, err := ask(ctx, s, leasesService.InspectLease, request)
	if err != nil {
		return nil, err
	}
	report := &LeaseReport{Header: s.header, ID: FormatID(id)}
	if len(first.Leases) == 0 {
		return report, nil
	}
	story := first.Leases[0]
	for int64(len(story.Keys)) < min(keyLimit, story.KeyCount) {
		request.SkipKeys = int64(len(story.Keys))
		request.KeyLimit = keyLimit - request.SkipKeys
		more, err := ask(ctx, s, leasesService.InspectLease, request)
		if err != nil {
			return nil, err
		}
		if len(more.Leases) == 0 || len(more.Leases[0].Keys) == 0 {
			if story.Ended != nil {
				report.Notes = append(report.Notes, "The names of its other keys have been compacted away.")
			}
			break
		}
		story.Keys = append(story.Keys, more.Leases[0].Keys...)
	}
	report.Lease = new(leaseOf(story))
	for _, earlier := range first.Leases[1:] {
		report.Earlier = append(report.Earlier, leaseOf(earlier))
	}
	return report, nil
}
