// Package gateway serves the gRPC API as JSON over HTTP and WebSockets, in the
// dialect of etcd's gateway, and holds the rules for browsers: CORS and the
// host whitelist.
//
// It only translates. Each request becomes a call on a gRPC connection, so
// validation, access checks and metrics are those of any other client.
package gateway

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/share"
)

// answerTimeout bounds the download of an answer that is not a stream.
const answerTimeout = 5 * time.Minute

// Prefixes returns the paths under which the gateway is to be mounted. They
// are equivalent: the older two are what some clients still send.
func Prefixes() []string { return []string{"/v3/", "/v3beta/", "/v3alpha/"} }

// anySize lifts gRPC's default limit on a response.
var anySize = grpc.MaxCallRecvMsgSize(math.MaxInt32)

// Options configures a Gateway.
type Options struct {
	// MaxDocumentBytes bounds one JSON request, and a body of declared length.
	MaxDocumentBytes int64
	// Relay is the one whose listener the gateway's connection was dialled on.
	Relay *share.Relay
	// Requests is the budget for the JSON that clients send. Answers stay
	// charged to the API's budgets until their clients have taken them.
	Requests *share.Pool
	// Metrics receives the gateway's series. Nil exports none.
	Metrics prometheus.Registerer
}

// Gateway is the HTTP handler for every path under Prefixes. Its server must
// take its connections from package share, and set the deadline for reading a
// body, which the gateway lifts once the body is read, and for a stream.
type Gateway struct {
	conn   grpc.ClientConnInterface
	opts   Options
	routes map[string]route

	rangeBytes    atomic.Int64
	rangesRefused prometheus.Counter
}

// New returns a gateway to the services behind conn.
func New(conn grpc.ClientConnInterface, opts Options) (*Gateway, error) {
	routes, err := loadRoutes()
	if err != nil {
		return nil, err
	}
	g := &Gateway{conn: conn, opts: opts, routes: routes}
	metrics := promauto.With(opts.Metrics)
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_gateway_range_bytes", Help: "Size of the large range answers that JSON clients have yet to take.",
	}, func() float64 { return float64(g.rangeBytes.Load()) })
	g.rangesRefused = metrics.NewCounter(prometheus.CounterOpts{
		Name: "tenure_gateway_ranges_refused_total", Help: "JSON ranges refused because too many were in flight.",
	})
	return g, nil
}

func (g *Gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, path, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	rt, found := g.routes[path]
	switch {
	case !found:
		writeError(w, status.Error(codes.NotFound, "Not Found"))
	case strings.EqualFold(r.Header.Get("Upgrade"), "websocket"):
		g.serveWebSocket(w, r, rt)
	case r.Method != http.MethodPost:
		writeError(w, status.Error(codes.Unimplemented, "Method Not Allowed"))
	case rt.streamsResponses:
		g.serveStream(w, r, rt)
	default:
		if err := g.serveUnary(w, r, rt); err != nil {
			writeError(w, err)
		}
	}
}

func (g *Gateway) serveUnary(w http.ResponseWriter, r *http.Request, rt route) error {
	x := g.begin(r)
	defer x.end()
	body, err := x.readBody(w, r, g.opts.MaxDocumentBytes)
	if err != nil {
		return err
	}
	request := rt.request.New().Interface()
	if err := newDecoder(bytes.NewReader(body), g.opts.MaxDocumentBytes).next(request); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if rt.method == pb.KV_Range_FullMethodName {
		return g.serveRange(x.ctx, w, request, r.ProtoAtLeast(1, 1))
	}
	response := rt.response.New().Interface()
	var header metadata.MD
	if err := g.conn.Invoke(x.ctx, rt.method, request, response, anySize, grpc.Header(&header)); err != nil {
		return err
	}
	for _, id := range header.Get("tenure-lease") {
		w.Header().Set("Tenure-Lease", id)
		w.Header().Set("Grpc-Metadata-Tenure-Lease", id)
		w.Header().Set("Access-Control-Expose-Headers", "tenure-lease")
	}
	return writeMessage(w, response)
}

func writeMessage(w http.ResponseWriter, m proto.Message) error {
	document, err := encode("", m, "")
	if err != nil {
		return err
	}
	boundAnswer(w)
	writeJSON(w, http.StatusOK, document)
	return nil
}

// boundAnswer sets a deadline that net/http clears when the answer is out.
func boundAnswer(w http.ResponseWriter) {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(answerTimeout))
}

func writeError(w http.ResponseWriter, err error) {
	f := failureOf(err)
	if f.Code == codes.Unauthenticated {
		w.Header().Set("WWW-Authenticate", f.Message)
	}
	document, _ := json.Marshal(f) // numbers and strings cannot fail
	writeJSON(w, f.httpStatus(), document)
}

func writeJSON(w http.ResponseWriter, code int, document []byte) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(document)))
	w.WriteHeader(code)
	_, _ = w.Write(document) // a client that has gone needs no answer
}
