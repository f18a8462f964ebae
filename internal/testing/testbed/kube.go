package testbed

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
)

// Kube is a kube-apiserver, with just enough of a client to drive it.
type Kube struct {
	*Process
	URL string
	// CAFile and Token let another program in as the administrator.
	CAFile, Token string

	client *http.Client
}

// StartKube starts $TESTBED_KUBE_APISERVER on a cluster and waits until it is
// ready. Only tests with the build tag "clients" may call it.
func StartKube(t testing.TB, c *Cluster, flags ...string) *Kube {
	t.Helper()
	ca := NewCA(t)
	port := Port(t)
	cert := ca.Issue("kube-apiserver")
	k := &Kube{
		URL:    fmt.Sprintf("https://127.0.0.1:%d", port),
		CAFile: ca.File,
		Token:  rand.Text(),
		client: &http.Client{Transport: &http.Transport{TLSClientConfig: ca.ClientTLS()}},
	}
	t.Cleanup(k.client.CloseIdleConnections)
	args := []string{
		"--etcd-servers=" + strings.Join(c.Endpoints(), ","),
		"--bind-address=127.0.0.1",
		"--advertise-address=127.0.0.1",
		"--endpoint-reconciler-type=none", // the others refuse a loopback address
		fmt.Sprintf("--secure-port=%d", port),
		"--tls-cert-file=" + cert.CertFile,
		"--tls-private-key-file=" + cert.KeyFile,
		"--token-auth-file=" + WriteFile(t, "tokens.csv", []byte(k.Token+",admin,admin,system:masters\n")),
		"--authorization-mode=RBAC",
		"--service-account-issuer=" + k.URL,
		"--service-account-key-file=" + cert.KeyFile,
		"--service-account-signing-key-file=" + cert.KeyFile,
		"--service-cluster-ip-range=10.96.0.0/24",
	}
	if c.CA != nil {
		args = append(args, "--etcd-cafile="+c.CA.File, "--etcd-certfile="+c.ClientCert.CertFile, "--etcd-keyfile="+c.ClientCert.KeyFile)
	}
	k.Process = Launch(t, Command(KubeAPIServer(t), append(args, flags...)...))
	for _, path := range []string{"/readyz", "/api/v1/namespaces/default"} {
		k.await("kube-apiserver's "+path, func(ctx context.Context) error {
			return k.Do(ctx, http.MethodGet, path, "", nil)
		})
	}
	return k
}

// KubeError is an answer other than 2xx.
type KubeError struct {
	Code int
	Body string
}

func (e *KubeError) Error() string { return fmt.Sprintf("HTTP %d: %s", e.Code, e.Body) }

// Do sends a JSON body, which may be empty, and decodes the answer into result unless that is nil.
func (k *Kube) Do(ctx context.Context, method, path, body string, result any) error {
	answer, err := k.Open(ctx, method, path, body)
	if err != nil {
		return err
	}
	defer func() { _ = answer.Close() }()
	content, err := io.ReadAll(answer)
	if err != nil || result == nil {
		return err
	}
	return json.Unmarshal(content, result)
}

// Open is Do for a streamed answer, such as a watch. The caller closes it.
func (k *Kube) Open(ctx context.Context, method, path, body string) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, k.URL+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+k.Token)
	request.Header.Set("Content-Type", "application/json")
	response, err := k.client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode/100 != 2 {
		defer func() { _ = response.Body.Close() }()
		message, _ := io.ReadAll(response.Body)
		return nil, &KubeError{Code: response.StatusCode, Body: string(message)}
	}
	return response.Body, nil
}
