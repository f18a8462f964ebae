package serving_test

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// awaitCharged waits until the bytes charged to a resource satisfy a condition.
func awaitCharged(t *testing.T, m *testbed.Member, resource string, good func(bytes float64) bool) {
	t.Helper()
	testbed.Eventually(t, "the charge for "+resource, func() error {
		_, page := m.Get("/metrics")
		_, rest, _ := strings.Cut(page, fmt.Sprintf("tenure_api_resource_used{resource=%q} ", resource))
		var bytes float64
		if _, err := fmt.Sscan(rest, &bytes); err != nil || !good(bytes) {
			return fmt.Errorf("it is %v: %w", bytes, err)
		}
		return nil
	})
}

func TestJSONCountsFromBeforeItIsReadUntilItIsTaken(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	put(t, m.Client(), "k", strings.Repeat("v", 1<<20))
	const read = `{"request_range":{"key":"aw=="}}`
	txn := `{"success":[` + strings.Repeat(read+",", 15) + read + `]}`
	const request = "POST /v3/kv/txn HTTP/1.1\r\nHost: x\r\nGrpc-Metadata-Tenure-Gateway-Ticket: 99\r\nContent-Length: %d\r\n\r\n%s"

	uploader := dialRaw(t, m.ClientURL)
	must(fmt.Fprintf(uploader, request, 1<<20, "{"))
	awaitCharged(t, m, "json_bytes", func(bytes float64) bool { return bytes >= 1<<20 })

	reader := dialRaw(t, m.ClientURL)
	must(fmt.Fprintf(reader, request, len(txn), txn))
	// The answer has begun, so the gateway has taken all of it from the API.
	wantLine(t, bufio.NewReader(reader), "200 OK")
	awaitCharged(t, m, "read_bytes", func(bytes float64) bool { return bytes >= 16<<20 })

	for resource, conn := range map[string]net.Conn{"json_bytes": uploader, "read_bytes": reader} {
		_ = conn.Close()
		awaitCharged(t, m, resource, func(bytes float64) bool { return bytes == 0 })
	}
}

func TestConnectionsWithOneCertificateAreOneClient(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{TLS: true, Flags: []string{"--warning-unary-request-duration=1ns"}})
	m := c.Members[0]
	name := regexp.MustCompile(`client\W+` + c.ClientCert.TLS.Leaf.Subject.CommonName)
	w := web{t, c.HTTP(), m.ClientURL}
	for key, call := range map[string]func(key string){
		"over-grpc": func(key string) { put(t, m.Client(), key, "") },
		"over-json": func(key string) { w.post("/v3/kv/put", fmt.Sprintf(`{"key":%q}`, b64(key))).want(t, 200, "") },
	} {
		testbed.Eventually(t, "a warning that names the client", func() error {
			call(key)
			for line := range strings.Lines(m.Log()) {
				if strings.Contains(line, key) && name.MatchString(line) {
					return nil
				}
			}
			return errors.New("there is none")
		})
	}
}
