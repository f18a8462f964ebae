package wire

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func TestClientIsBoundedAndCutBetweenCharacters(t *testing.T) {
	short := Client{User: "u", Address: "10.0.0.1:2"}
	if got := DecodeClient(short.Encode()); got != short {
		t.Errorf("got %+v", got)
	}
	long := strings.Repeat("é", 1000)
	encoded := Client{long, long, long, long}.Encode()
	if agent := DecodeClient(encoded).Agent; len(encoded) > MaxClientBytes || !utf8.ValidString(agent) || !strings.HasSuffix(agent, "é…") {
		t.Errorf("got %d bytes, with the agent %q", len(encoded), agent)
	}
}

func TestClientAndTimeOfDayNeedFormat2(t *testing.T) {
	for _, e := range []Entry{{UnixMillis: 1}, {Commands: []Command{{Kind: LeaseRevoke, Client: "c"}}}} {
		if e.Format() != Format2 || e.Marshal()[0] == 1 {
			t.Errorf("%+v has format %d", e, e.Format())
		}
	}
}
