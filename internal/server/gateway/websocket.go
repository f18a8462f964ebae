package gateway

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/coder/websocket"
)

func (g *Gateway) serveWebSocket(w http.ResponseWriter, r *http.Request, rt route) {
	// A browser cannot set headers here, and offers "Bearer, TOKEN" as subprotocols.
	if token, ok := strings.CutPrefix(r.Header.Get("Sec-WebSocket-Protocol"), "Bearer,"); ok {
		r = r.Clone(r.Context())
		r.Header.Set("Authorization", strings.TrimSpace(token))
	}
	// Guard has checked the origin.
	conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{"Bearer"}, InsecureSkipVerify: true})
	if err != nil {
		return // Accept has answered
	}
	conn.SetReadLimit(-1) // the decoder bounds each request, and words the refusal

	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	call := g.begin(r.WithContext(ctx))
	defer call.end()
	g.relay(call, rt, &socketExchange{conn: conn, ctx: r.Context(), gone: cancel})
}

type socketExchange struct {
	conn    *websocket.Conn
	ctx     context.Context
	gone    context.CancelFunc // ends the call: a socket, unlike a body, has no half-close
	message io.Reader          // what is left of the current one, or nil
}

// Read runs the client's messages together, whether text or binary.
func (x *socketExchange) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil {
		if x.message == nil {
			_, x.message, err = x.conn.Reader(x.ctx)
			continue
		}
		n, err = x.message.Read(p)
		if errors.Is(err, io.EOF) {
			x.message = nil
			err = nil
		}
	}
	if err != nil {
		x.gone()
	}
	return n, err
}

func (x *socketExchange) send(document []byte) error {
	return x.conn.Write(x.ctx, websocket.MessageText, bytes.TrimSuffix(document, []byte("\n")))
}

func (x *socketExchange) finish(err error) {
	if err != nil {
		_ = x.send(failureOf(err).inStream())
	}
	_ = x.conn.Close(websocket.StatusNormalClosure, "")
}
