package top

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"unicode"

	"github.com/tenure-db/tenure/internal/api/adminpb"
)

// accountsOf returns accounts in which every name is the same text.
func accountsOf(text string, seconds int64, u *adminpb.Usage) *adminpb.AccountsResponse {
	id := &adminpb.Identity{User: text, Certificate: text, Address: text, Agent: text}
	all := &adminpb.Part{Name: text, Traffic: 1}
	return &adminpb.AccountsResponse{
		WindowNanos: seconds * 1e9, Total: u,
		Clients:  []*adminpb.ClientAccount{{Client: id, Usage: u, Traffic: 1, Connection: text, Method: all, Prefix: all}},
		Prefixes: []*adminpb.NamedAccount{{Name: text, Usage: u}},
		Methods:  []*adminpb.NamedAccount{{Name: text, Usage: u}},
		Slowest:  []*adminpb.SlowCall{{Client: id, Method: text, Key: text, Code: text}},
	}
}

func TestRatesAllowForAMemberThatHasJustStarted(t *testing.T) {
	r := Sum([]Answer{
		{Name: "old", Accounts: accountsOf("a", 60, &adminpb.Usage{Calls: 600})},
		{Name: "new", Accounts: accountsOf("a", 2, &adminpb.Usage{Calls: 20})},
	})
	if len(r.Clients) != 1 || r.Clients[0].Calls != 620 || r.Clients[0].CallsPerSecond != 20 || r.Seconds != 60 {
		t.Errorf("got %+v", r)
	}
}

func TestMainlyMeansOverHalfOfTheTrafficWithAllMembers(t *testing.T) {
	member := func(connection string, traffic int64, method string, ofMethod int64, prefix string, ofPrefix int64) Answer {
		return Answer{Accounts: &adminpb.AccountsResponse{Clients: []*adminpb.ClientAccount{{
			Connection: connection, Traffic: traffic,
			Method: &adminpb.Part{Name: method, Traffic: ofMethod}, Prefix: &adminpb.Part{Name: prefix, Traffic: ofPrefix},
		}}}}
	}
	for want, answers := range map[string][]Answer{
		"mainly Put; mainly on /a/; seen at h:1": {member("h:1", 10, "Put", 6, "/a/", 10)},
		"mainly on /a/; seen at h:1":             {member("h:1", 10, "Put", 5, "/a/", 6)},
		"seen at h:2":                            {member("h:1", 9, "Put", 9, "/a/", 9), member("h:2", 10, "Get", 8, "/b/", 8)},
		"mainly Put; seen at h:3": {
			member("h:1", 8, "Put", 8, "/a/", 8), member("h:2", 8, "Put", 8, "/b/", 8), member("h:3", 10, "Get", 10, "/c/", 10),
		},
	} {
		if got := Sum(answers).Clients[0].Details(); got != "no user agent; "+want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestNoNameCanSteerTheTerminal(t *testing.T) {
	const hostile = "x\x1b]0;title\a\r\n\t\u009b\u202e\xff"
	r := Sum([]Answer{
		{Name: hostile, Accounts: accountsOf(hostile, 1, &adminpb.Usage{Calls: 1})},
		{Name: hostile, Err: errors.New(hostile)},
	})
	text := r.text()
	if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && (!unicode.IsPrint(r) || r == unicode.ReplacementChar) }) {
		t.Errorf("got %q", text)
	}
	if !strings.Contains(text, fmt.Sprintf("MISSING: member %q", hostile)) {
		t.Errorf("got %s", text)
	}
}

func TestScreenKeepsTheHeaviestOfEveryListThatFit(t *testing.T) {
	var answers []Answer
	for i := range int64(50) {
		answers = append(answers, Answer{Accounts: accountsOf(fmt.Sprint("name", i), 1, &adminpb.Usage{Calls: i})})
	}
	r := Sum(answers)
	for _, height := range []int{1, 5, 24, 60} {
		screen := r.Screen(height)
		if lines := strings.Count(screen, "\n") + 1; lines > height || lines < height-6 {
			t.Errorf("%d lines for a height of %d", lines, height)
		}
		if height >= 24 && (!strings.Contains(screen, "SLOWEST") || !strings.Contains(screen, "\nname49 at name49")) {
			t.Errorf("at a height of %d:\n%s", height, screen)
		}
	}
}
