package serving_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// step is one request. For a stream, messages is how many answers to compare.
// Fields named in varying need only be present in both.
type step struct {
	path, body string
	messages   int
	varying    []string
}

// Keys are a, b and c (YQ==, Yg==, Yw==); values are 1 and 2 (MQ==, Mg==).
var gatewayScript = []step{
	{path: "/v3/kv/put", body: `{"key":"YQ==","value":"MQ=="}`},
	{path: "/v3beta/kv/put", body: `{"key":"YQ","value":"Mg","prevKv":true,"unknown":[1]}`},
	{path: "/v3/kv/put", body: `{"key":"Yg==","value":null} trailing`},
	{path: "/v3/kv/put", body: `{"key":"-_8=","value":"+/8="}`},
	{path: "/v3/kv/put"},
	{path: "/v3/kv/put", body: `{"key":"YQ==","lease":"5"}`},
	{path: "/v3/kv/put", body: `{"key":`, varying: []string{"message"}},
	{path: "/v3/kv/put", body: `{"key":"not base64!"}`, varying: []string{"message"}},
	{path: "/v3/kv/put", body: `[]`, varying: []string{"message"}},
	{path: "/v3/kv/put", body: fmt.Sprintf(`{"key":"YQ==","value":%q}`, b64(strings.Repeat("v", 1600<<10)))},
	{path: "/v3/kv/put", body: fmt.Sprintf(`{"key":"YQ==","value":%q}`, b64(strings.Repeat("v", 2100<<10))), varying: []string{"message"}},
	{path: "/v3/kv/range", body: `{"key":"eg=="}`},
	{path: "/v3/kv/range", body: `{"key":"AA==","range_end":"AA==","limit":2,"sort_order":"DESCEND","sort_target":3}`},
	{path: "/v3/kv/range", body: `{"key":"AA==","rangeEnd":"AA==","limit":"1","keys_only":true,"revision":"3"}`},
	{path: "/v3/kv/range", body: `{"key":"YQ==","revision":99}`},
	{path: "/v3/kv/range", body: `{"key":"YQ==","sort_order":"SIDEWAYS"}`},
	{path: "/v3/kv/txn", body: `{"compare":[{"key":"Yw==","target":"CREATE","create_revision":0}],
		"success":[{"request_put":{"key":"Yw==","value":"MQ=="}},{"requestRange":{"key":"Yw=="}}]}`},
	{path: "/v3/kv/txn", body: `{"compare":[{"key":"Yw==","target":"VALUE","result":"EQUAL","value":"Mg=="}],
		"failure":[{"request_delete_range":{"key":"Yw==","prev_kv":true}}]}`},
	{path: "/v3/kv/txn", body: `{}`},
	// The header of past events names the last of them, where etcd's names the newest revision.
	{path: "/v3/watch", body: `{"create_request":{"key":"YQ==","start_revision":1,"prev_kv":true}}`, messages: 2, varying: []string{"revision"}},
	{path: "/v3/watch", body: `{"create_request":{"key":"Yw==","start_revision":"1","filters":["NOPUT"]}}`, messages: 2},
	{path: "/v3/watch", body: `{"create_request":{"key":"YQ==","watch_id":4}} {"cancel_request":{"watch_id":4}}`, messages: 2},
	{path: "/v3/kv/compaction", body: `{"revision":4,"physical":true}`},
	{path: "/v3/kv/range", body: `{"key":"YQ==","revision":2}`},
	{path: "/v3/kv/deleterange", body: `{"key":"YQ==","range_end":"Yw==","prev_kv":true}`},
	{path: "/v3/lease/grant", body: `{"ID":"9007199254740993","TTL":600}`},
	{path: "/v3/lease/grant", body: `{"ID":9007199254740993,"TTL":"600"}`},
	{path: "/v3/lease/keepalive", body: `{"ID":"9007199254740993"}{"ID":5}`, messages: 2},
	{path: "/v3/lease/leases"},
	{path: "/v3/kv/lease/leases"},
	{path: "/v3/lock/lock", body: `{"name":"bA==","lease":"9007199254740993"}`},
	{path: "/v3/lease/timetolive", body: `{"ID":"9007199254740993","keys":true}`, varying: []string{"TTL"}},
	{path: "/v3/lock/unlock", body: fmt.Sprintf(`{"key":%q}`, b64("l/20000000000001"))},
	{path: "/v3/election/campaign", body: `{"name":"ZQ==","lease":"9007199254740993","value":"MQ=="}`},
	{path: "/v3/election/leader", body: `{"name":"ZQ=="}`},
	{path: "/v3/election/observe", body: `{"name":"ZQ=="}`, messages: 1},
	{path: "/v3/kv/lease/revoke", body: `{"ID":"9007199254740993"}`},
	{path: "/v3/lease/revoke", body: `{"ID":"9007199254740993"}`},
	{path: "/v3/kv/lease/timetolive", body: `{"ID":5}`},
	{path: "/v3/election/leader", body: `{"name":"ZQ=="}`},
	{path: "/v3/cluster/member/list", varying: []string{"ID", "peerURLs", "clientURLs"}},
	{path: "/v3/maintenance/alarm", body: `{"action":"GET"}`},
	{path: "/v3/maintenance/hashkv"},
	{path: "/v3/auth/role/add", body: `{"name":"r"}`},
	{path: "/v3/auth/role/grant", body: `{"name":"r","perm":{"permType":"READWRITE","key":"YQ=="}}`},
	{path: "/v3/auth/role/get", body: `{"role":"r"}`},
	{path: "/v3/auth/user/get", body: `{"name":"nobody"}`},
	{path: "/v3/auth/enable"},
	{path: "/v3/auth/status"},
	{path: "/v3/auth/authenticate", body: `{"name":"a","password":"b"}`},
	{path: "/v3/kv/nothing"},
	{path: "GET /v3/kv/range"},
}

func TestGatewayAnswersAsEtcdDoes(t *testing.T) {
	t.Parallel()
	ours := webOf(t, startOne(t).ClientURL)
	theirs := webOf(t, testbed.Start(t, testbed.Options{Program: testbed.Etcd(t)}).Members[0].ClientURL)
	for _, s := range gatewayScript {
		if got, want := s.run(ours), s.run(theirs); got != want {
			t.Errorf("%s %.200s\nTenure: %s\n  etcd: %s", s.path, s.body, got, want)
		}
	}
}

// run returns the answer in a form that is equal for equal behaviour.
func (s step) run(w web) string {
	w.t.Helper()
	method := "POST"
	path, isGet := strings.CutPrefix(s.path, "GET ")
	if isGet {
		method = "GET"
	}
	response := w.open(method, path, strings.NewReader(s.body))
	defer response.Body.Close()
	out := fmt.Sprint(response.StatusCode, " ", response.Header.Get("Content-Type"))
	documents := json.NewDecoder(response.Body)
	for range max(s.messages, 1) {
		var document map[string]any
		if err := documents.Decode(&document); err != nil {
			return out + " " + err.Error()
		}
		if document["error"] == document["message"] {
			delete(document, "error") // Tenure repeats the message under its older name
		}
		blank(document, slices.Concat(s.varying, []string{"cluster_id", "member_id", "raft_term"}))
		out += " " + string(must(json.Marshal(document)))
	}
	return out
}

func blank(value any, names []string) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			blank(item, names)
		}
	case map[string]any:
		for name, item := range value {
			blank(item, names)
			if slices.Contains(names, name) {
				value[name] = "*"
			}
		}
	}
}
