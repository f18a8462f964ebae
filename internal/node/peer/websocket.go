package peer

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"

	"github.com/coder/websocket"
)

// webSocketPath is where a member asks for a WebSocket. That then carries the
// same bytes as a connection of its own would, through any HTTP/1.1 proxy that
// passes upgrades on.
const webSocketPath = "/tenure/peer"

// webSocket is the bytes inside a WebSocket.
type webSocket struct {
	net.Conn
	under *conn
}

func newWebSocket(ws *websocket.Conn, under *conn) net.Conn {
	return webSocket{websocket.NetConn(under.ctx, ws, websocket.MessageBinary), under}
}

func (w webSocket) LocalAddr() net.Addr  { return w.under.LocalAddr() }
func (w webSocket) RemoteAddr() net.Addr { return w.under.RemoteAddr() }

// Close closes the connection first, so that the WebSocket's closing handshake
// cannot wait for an end that is silent.
func (w webSocket) Close() error {
	err := w.under.Close()
	_ = w.Conn.Close()
	return err
}

// upgrade asks the member at peerURL to make c a WebSocket. A ticket other than
// zero says that this is the call back which that member asked for.
func upgrade(c *conn, peerURL string, ticket uint64) (net.Conn, error) {
	// The scheme is plain whatever the URL's, since the dialer has done TLS.
	target := url.URL{Scheme: "http", Host: "localhost", Path: webSocketPath}
	if u, err := url.Parse(peerURL); err == nil && u.Host != "" {
		target.Host = u.Host
	}
	if ticket != 0 {
		target.RawQuery = "ticket=" + hex(ticket)
	}
	client := &http.Client{
		Transport: &http.Transport{
			DialContext:            func(context.Context, string, string) (net.Conn, error) { return c, nil },
			MaxResponseHeaderBytes: maxHeaderBytes,
		},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	ws, _, err := websocket.Dial(c.ctx, target.String(), &websocket.DialOptions{HTTPClient: client}) //nolint:bodyclose // Dial closes it.
	if err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("over HTTP/1.1: %w", c.explain(err))
	}
	return newWebSocket(ws, c), nil
}

func (p *Port) serveWebSocket(w http.ResponseWriter, r *http.Request) {
	// A browser cannot speak gRPC to this port, and must not get in this way.
	if r.Header.Get("Origin") != "" {
		http.Error(w, "only members may connect here", http.StatusForbidden)
		return
	}
	deliver := p.grpcConns.Offer
	if query := r.URL.Query(); query.Has("ticket") {
		ticket, _ := strconv.ParseUint(query.Get("ticket"), 16, 64) // A malformed one is unknown.
		asker := p.callBacks.claim(ticket)
		if asker == nil {
			http.Error(w, "nobody waits for this call", http.StatusNotFound)
			return
		}
		deliver = asker.Offer
	}
	ws, err := websocket.Accept(w, r, nil)
	if err != nil {
		return // Accept has answered.
	}
	c := connAt(r.Context().Value(http.LocalAddrContextKey).(net.Addr))
	carrier := newWebSocket(ws, c)
	if deliver(c.ctx, carrier) != nil {
		_ = carrier.Close()
	}
}
