// Package serving_test checks how a real server process meets the network: its
// listeners, TLS, JSON gateway, monitoring, tracing and limits.
package serving_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// startOne starts a lone member with the given flags.
func startOne(t *testing.T, flags ...string) *testbed.Member {
	t.Helper()
	return testbed.Start(t, testbed.Options{Flags: flags}).Members[0]
}

func put(t *testing.T, client *clientv3.Client, key, value string) {
	t.Helper()
	if _, err := client.Put(testbed.Context(t), key, value); err != nil {
		t.Fatalf("put %s: %v", key, err)
	}
}

// must returns value, and ends the test binary if a step that cannot
// reasonably fail did.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func b64(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }

func hostOf(address string) string { return must(url.Parse(address)).Host }

// web is an HTTP client of one server.
type web struct {
	t      *testing.T
	client *http.Client
	base   string
}

func webOf(t *testing.T, base string) web {
	transport := &http.Transport{}
	t.Cleanup(transport.CloseIdleConnections)
	return web{t, &http.Client{Transport: transport}, base}
}

type answer struct {
	code   int
	header http.Header
	body   string
}

// open sends a request as curl -d would. Headers are names and values in turn.
func (w web) open(method, path string, body io.Reader, headers ...string) *http.Response {
	w.t.Helper()
	request := must(http.NewRequestWithContext(testbed.Context(w.t), method, w.base+path, body))
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	response, err := w.client.Do(request)
	if err != nil {
		w.t.Fatal(err)
	}
	w.t.Cleanup(func() { _ = response.Body.Close() })
	return response
}

func (w web) do(method, path, body string, headers ...string) answer {
	w.t.Helper()
	response := w.open(method, path, strings.NewReader(body), headers...)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	if err != nil {
		w.t.Fatal(err)
	}
	return answer{response.StatusCode, response.Header, string(content)}
}

func (w web) get(path string, headers ...string) answer {
	w.t.Helper()
	return w.do(http.MethodGet, path, "", headers...)
}

func (w web) post(path, body string, headers ...string) answer {
	w.t.Helper()
	return w.do(http.MethodPost, path, body, headers...)
}

// is reports how a differs from the given status with text in its body.
func (a answer) is(code int, text string) error {
	if a.code != code || !strings.Contains(a.body, text) {
		return fmt.Errorf("got %d %.300q, want %d with %q", a.code, a.body, code, text)
	}
	return nil
}

func (a answer) want(t *testing.T, code int, text string) answer {
	t.Helper()
	if err := a.is(code, text); err != nil {
		t.Fatal(err)
	}
	return a
}

// field returns a string at the top level of a JSON answer.
func (a answer) field(name string) string {
	var fields map[string]any
	_ = json.Unmarshal([]byte(a.body), &fields)
	text, _ := fields[name].(string)
	return text
}

func awaitMetric(t *testing.T, m *testbed.Member, name string, wanted func(float64) bool) {
	t.Helper()
	testbed.Eventually(t, "the metric "+name, func() error {
		if value := m.Metric(name); !wanted(value) {
			return fmt.Errorf("it is %v", value)
		}
		return nil
	})
}

func positive(value float64) bool { return value > 0 }
