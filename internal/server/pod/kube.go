package pod

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	// accountDir is where Kubernetes puts a pod's credentials.
	accountDir     = "/var/run/secrets/kubernetes.io/serviceaccount"
	callTimeout    = 5 * time.Second
	maxAnswerBytes = 4 << 20
)

// errRefused is the API server's word that an object is missing or off limits, as
// all are once the chart has been uninstalled.
var errRefused = errors.New("refused")

// kube makes the four calls that a pod needs. client-go is far too large
// a dependency for them.
type kube struct {
	url, namespace string
	client         *http.Client
}

func inCluster() (*kube, error) {
	host := os.Getenv("KUBERNETES_SERVICE_HOST")
	if host == "" {
		return nil, errors.New("this is not a pod: KUBERNETES_SERVICE_HOST is not set")
	}
	namespace, err := os.ReadFile(filepath.Join(accountDir, "namespace"))
	if err != nil {
		return nil, fmt.Errorf("the pod needs its service account's token: %w", err)
	}
	authorities, err := os.ReadFile(filepath.Join(accountDir, "ca.crt"))
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authorities)
	return &kube{
		url:       "https://" + net.JoinHostPort(host, os.Getenv("KUBERNETES_SERVICE_PORT")),
		namespace: strings.TrimSpace(string(namespace)),
		client: &http.Client{
			Timeout:   callTimeout,
			Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}},
		},
	}, nil
}

// scale returns the number of pods that a StatefulSet should have, and the
// selector of those pods, which their volume claims match too.
func (k *kube) scale(ctx context.Context, statefulSet string) (replicas int, selector string, err error) {
	var scale struct {
		Spec   struct{ Replicas int }
		Status struct{ Selector string }
	}
	err = k.call(ctx, http.MethodGet, "/apis/apps/v1", "statefulsets/"+statefulSet+"/scale", nil, &scale)
	return scale.Spec.Replicas, scale.Status.Selector, err
}

// claims returns the names of the volume claims that match a selector.
func (k *kube) claims(ctx context.Context, selector string) ([]string, error) {
	var list struct {
		Items []struct{ Metadata struct{ Name string } }
	}
	err := k.call(ctx, http.MethodGet, "/api/v1", "persistentvolumeclaims?labelSelector="+url.QueryEscape(selector), nil, &list)
	var names []string
	for _, claim := range list.Items {
		names = append(names, claim.Metadata.Name)
	}
	return names, err
}

func (k *kube) configMap(ctx context.Context, name string) (map[string]string, error) {
	var configMap struct{ Data map[string]string }
	err := k.call(ctx, http.MethodGet, "/api/v1", "configmaps/"+name, nil, &configMap)
	return configMap.Data, err
}

// patchConfigMap sets some keys in one step, and deletes those whose value is nil.
func (k *kube) patchConfigMap(ctx context.Context, name string, changes map[string]*string) error {
	patch, _ := json.Marshal(map[string]any{"data": changes}) // Strings cannot fail.
	return k.call(ctx, http.MethodPatch, "/api/v1", "configmaps/"+name, patch, new(struct{}))
}

func (k *kube) call(ctx context.Context, method, group, resource string, patch []byte, result any) error {
	// The token is read each time, because Kubernetes replaces it before it expires.
	token, err := os.ReadFile(filepath.Join(accountDir, "token"))
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, method, k.url+group+"/namespaces/"+k.namespace+"/"+resource, bytes.NewReader(patch))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	request.Header.Set("Content-Type", "application/merge-patch+json")
	response, err := k.client.Do(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	answer := json.NewDecoder(io.LimitReader(response.Body, maxAnswerBytes))
	switch response.StatusCode {
	case http.StatusOK:
		return answer.Decode(result)
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound:
		return fmt.Errorf("%s %s was %w: %s", method, resource, errRefused, response.Status)
	default:
		return fmt.Errorf("%s %s failed: %s", method, resource, response.Status)
	}
}
