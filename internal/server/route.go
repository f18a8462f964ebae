package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"golang.org/x/net/http2"

	"github.com/tenure-db/tenure/internal/connqueue"
	"github.com/tenure-db/tenure/internal/server/tlsconf"
)

// routes says what becomes of a socket's connections. If grpc or http is nil,
// the other takes them all.
type routes struct {
	grpc, http *connqueue.Queue
	tls        *tlsconf.Source
	// check, if set, may refuse a connection after its TLS handshake.
	check func(context.Context, *tls.Conn) error
	// preferHTTP1 is for a port that takes all HTTP/2 for gRPC. A web client that
	// offers both versions must be given the older.
	preferHTTP1 bool
}

const (
	// Four bytes tell the protocols apart, and every protocol sends as many
	// before it waits for an answer.
	http2Opening      = "PRI "
	tlsHandshakeFirst = 0x16
)

var errSilent = errors.New("the connection ended before it said anything")

// route picks the server for a whole connection, so that gRPC can use its own
// HTTP/2 transport, which is much faster than going through net/http.
func (to routes) route(ctx context.Context, c *conn, s *socket) (net.Conn, *connqueue.Queue, error) {
	opening, err := c.peek(len(http2Opening))
	switch {
	case err != nil:
		return nil, nil, errSilent
	case opening[0] == tlsHandshakeFirst && s.secure:
		return to.routeTLS(ctx, c)
	case opening[0] == tlsHandshakeFirst:
		return nil, nil, errors.New("the other end speaks TLS to a URL that is clear text")
	case !s.plain:
		answerHTTP(c, "400 Bad Request", "this port needs TLS: use https")
		return nil, nil, errors.New("the other end speaks clear text to a URL that needs TLS")
	case string(opening) != http2Opening && to.http == nil:
		answerHTTP(c, "400 Bad Request", "this port serves only gRPC")
		return nil, nil, errors.New("the other end speaks HTTP/1 to a URL that serves only gRPC")
	}
	return c, to.pick(string(opening) == http2Opening), nil
}

// routeTLS decides by ALPN: gRPC clients offer h2 alone, and HTTP clients offer
// http/1.1 beside it. A proxy that offers both and then sends gRPC still gets
// there, through net/http.
func (to routes) routeTLS(ctx context.Context, c *conn) (net.Conn, *connqueue.Queue, error) {
	var onlyH2 bool
	secured := tls.Server(c, &tls.Config{
		MinVersion: tls.VersionTLS12,
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			onlyH2 = slices.Contains(hello.SupportedProtos, "h2") && !slices.Contains(hello.SupportedProtos, "http/1.1")
			if to.preferHTTP1 {
				return to.tls.Server("http/1.1", "h2"), nil
			}
			return to.tls.Server("h2", "http/1.1"), nil
		},
	})
	if err := secured.HandshakeContext(ctx); err != nil {
		linger(c) // so that the alert, which names the cause, arrives
		return nil, nil, err
	}
	if to.check != nil {
		if err := to.check(ctx, secured); err != nil {
			return nil, nil, err
		}
	}
	c.Secured(secured.ConnectionState())
	return secured, to.pick(onlyH2), nil
}

func (to routes) pick(looksLikeGRPC bool) *connqueue.Queue {
	if to.http == nil || looksLikeGRPC && to.grpc != nil {
		return to.grpc
	}
	return to.http
}

// refuse tells a client, in its own protocol, that there is no room for it.
func refuse(c net.Conn, isGRPC bool) {
	const reason = "too many connections"
	secured, isTLS := c.(*tls.Conn)
	isH2 := isGRPC || (isTLS && secured.ConnectionState().NegotiatedProtocol == "h2")
	if !isH2 {
		answerHTTP(c, "503 Service Unavailable", reason)
		return
	}
	frames := http2.NewFramer(c, nil)
	if frames.WriteSettings() == nil && frames.WriteGoAway(0, http2.ErrCodeEnhanceYourCalm, []byte(reason)) == nil {
		linger(c)
	}
}

func answerHTTP(c net.Conn, status, text string) {
	const format = "HTTP/1.1 %s\r\nContent-Type: text/plain\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s\n"
	if _, err := fmt.Fprintf(c, format, status, len(text)+1, text); err == nil {
		linger(c)
	}
}

// linger reads for a moment. Closing with input unread resets the connection,
// and the other end may then lose what was just written.
func linger(c net.Conn) {
	_ = c.SetReadDeadline(time.Now().Add(250 * time.Millisecond))
	_, _ = io.CopyN(io.Discard, c, 1<<20)
}
