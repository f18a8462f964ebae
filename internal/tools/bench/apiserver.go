package bench

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/localcluster"
)

const (
	configMapsPath = "/api/v1/namespaces/default/configmaps"
	// Kubernetes' own components speak this. Each body is kubeMagic and an envelope.
	kubeProtobuf = "application/vnd.kubernetes.protobuf"
	kubeMagic    = "k8s\x00"
)

// Numbers of the fields of Kubernetes' messages.
const (
	fieldEnvelopeType  = 1
	fieldEnvelopeBody  = 2
	fieldMetadata      = 1 // of an object or a list
	fieldName          = 1 // of an object's metadata
	fieldObjectVersion = 6 // of an object's metadata
	fieldListVersion   = 2 // of a list's metadata
	fieldContinue      = 3 // of a list's metadata
	fieldItems         = 2 // of a list
	fieldData          = 2 // of a ConfigMap
	fieldEventObject   = 2
	fieldObjectBytes   = 1 // of an event's object
)

// An apiServer is a kube-apiserver on a run's cluster, and a client of it.
type apiServer struct {
	command []string
	logPath string
	process *localcluster.Process

	url    string
	client *http.Client
}

// newAPIServer prepares one whose settings are the defaults, but for those that it must be given.
func (r *run) newAPIServer() (*apiServer, error) {
	binary, err := exec.LookPath(r.kubeAPIServer)
	if err != nil {
		return nil, fmt.Errorf("this scenario needs --kube-apiserver: %w", err)
	}
	addresses, err := localcluster.FreeAddresses(1)
	if err != nil {
		return nil, err
	}
	host, port, err := net.SplitHostPort(addresses[0])
	if err != nil {
		return nil, err
	}
	cert := filepath.Join(r.dir, certName)
	key := filepath.Join(r.dir, keyName)
	url := "https://" + addresses[0]
	return &apiServer{
		command: []string{
			binary, "--etcd-servers=" + strings.Join(r.cluster.Endpoints(), ","),
			"--etcd-cafile=" + cert, "--etcd-certfile=" + cert, "--etcd-keyfile=" + key,
			"--bind-address=" + host, "--advertise-address=" + host, "--secure-port=" + port,
			"--endpoint-reconciler-type=none", // The others refuse a loopback address.
			"--tls-cert-file=" + cert, "--tls-private-key-file=" + key, "--client-ca-file=" + cert,
			"--service-account-issuer=" + url, "--service-account-key-file=" + key, "--service-account-signing-key-file=" + key,
			"--service-cluster-ip-range=10.96.0.0/24",
		},
		logPath: filepath.Join(r.dir, "kube-apiserver.log"),
		url:     url,
		client:  &http.Client{Transport: &http.Transport{TLSClientConfig: r.tls.Clone(), ForceAttemptHTTP2: true}},
	}, nil
}

// start returns once the server is ready, and has read every ConfigMap into its cache.
func (a *apiServer) start(ctx context.Context) (err error) {
	a.process, err = localcluster.Launch(localcluster.Command(a.command[0], a.command[1:]...), a.logPath)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	// Only the cache can answer the last of these, and it refuses until it is filled.
	for _, path := range []string{"/readyz", "/api/v1/namespaces/default", configMapsPath + "?resourceVersion=0&labelSelector=none"} {
		if err := a.await(ctx, path); err != nil {
			return err
		}
	}
	return nil
}

func (a *apiServer) await(ctx context.Context, path string) error {
	for {
		_, err := a.call(ctx, http.MethodGet, path, nil)
		if err == nil || load.Sleep(ctx, 50*time.Millisecond) != nil {
			return err
		}
		if !a.process.Running() {
			log, err := os.ReadFile(a.logPath)
			return errors.Join(fmt.Errorf("kube-apiserver exited: %s", log[max(len(log)-1000, 0):]), err)
		}
	}
}

func (a *apiServer) kill() {
	a.client.CloseIdleConnections()
	if a.process != nil {
		a.process.Kill()
	}
}

// open returns the body of a successful answer, which the caller closes.
func (a *apiServer) open(ctx context.Context, method, path string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, a.url+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", kubeProtobuf)
	request.Header.Set("Accept", kubeProtobuf)
	request.Header.Set("Accept-Encoding", "identity")
	response, err := a.client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode/100 != 2 {
		return nil, errors.Join(fmt.Errorf("%s %s: %s", method, path, response.Status), response.Body.Close())
	}
	return response.Body, nil
}

func (a *apiServer) call(ctx context.Context, method, path string, body []byte) ([]byte, error) {
	answer, err := a.open(ctx, method, path, body)
	if err != nil {
		return nil, err
	}
	defer answer.Close()
	return io.ReadAll(answer)
}

// watch shows hear each ConfigMap that changes after a version, until it wants no
// more or the server ends the watch.
func (a *apiServer) watch(ctx context.Context, version string, hear func(object []byte) (more bool, err error)) error {
	events, err := a.open(ctx, http.MethodGet, configMapsPath+"?watch=true&resourceVersion="+version, nil)
	if err != nil {
		return err
	}
	defer events.Close()
	var event []byte
	for {
		var length uint32
		err := binary.Read(events, binary.BigEndian, &length)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		event = slices.Grow(event[:0], int(length))[:length]
		if _, err := io.ReadFull(events, event); err != nil {
			return err
		}
		if more, err := hear(unwrap(field(event, fieldEventObject, fieldObjectBytes))); !more {
			return err
		}
	}
}

// configMap returns the body of a request that writes one.
func configMap(name string, value []byte) []byte {
	kind := appendField(appendField(nil, 1, []byte("v1")), 2, []byte("ConfigMap"))
	entry := appendField(appendField(nil, 1, []byte("value")), 2, value)
	object := appendField(nil, fieldMetadata, appendField(nil, fieldName, []byte(name)))
	object = appendField(object, fieldData, entry)
	return appendField(appendField([]byte(kubeMagic), fieldEnvelopeType, kind), fieldEnvelopeBody, object)
}

func appendField(message []byte, number protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(message, number, protowire.BytesType), value)
}

// unwrap returns the object or list in an envelope.
func unwrap(body []byte) []byte {
	return field(bytes.TrimPrefix(body, []byte(kubeMagic)), fieldEnvelopeBody)
}
