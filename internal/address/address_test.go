package address

import "testing"

func TestSpellingsOfOneEndpointAreTheSame(t *testing.T) {
	for pair, want := range map[[2]string]bool{
		{"http://[::1]:2380", "http://[0:0:0:0:0:0:0:0001]:2380"}:   true,
		{"http://[FD00::A]:2380", "http://[fd00::a]:2380/"}:         true,
		{"http://10.0.0.1:2380", "http://[::ffff:10.0.0.1]:02380"}:  true,
		{"https://Node.Example.:2380", "HTTPS://node.example:2380"}: true,
		{"http://a:2380", "https://a:2380"}:                         false,
		{"http://a:2380", "http://a:2381"}:                          false,
		{"http://[fe80::1%25a]:1", "http://[fe80::1%25b]:1"}:        false,
		{"unix://Socket:1", "unix://socket:1"}:                      false,
	} {
		if got := Same(pair[0], pair[1]); got != want {
			t.Errorf("Same(%q, %q) is %v", pair[0], pair[1], got)
		}
	}
	if !SameSet([]string{"http://A:1", "http://b:1"}, []string{"http://b:1", "http://a:1"}) || SameSet([]string{"http://a:1"}, nil) {
		t.Error("SameSet must ignore order and spelling, and nothing else")
	}
}
