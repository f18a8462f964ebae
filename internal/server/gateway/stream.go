package gateway

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/share"
)

// exchange is the client's side of a stream: an HTTP request or a WebSocket.
type exchange interface {
	// Read yields the client's JSON requests, one after another.
	io.Reader
	// send delivers one document, which ends in a newline, as a unit.
	send(document []byte) error
	// finish reports err, if there is one, and unblocks Read.
	finish(err error)
}

// relay runs one call from start to end. It holds one message in each
// direction, so a slow client slows its own stream and nothing piles up here.
func (g *Gateway) relay(call *clientCall, rt route, x exchange) {
	ctx, cancel := context.WithCancelCause(call.ctx)
	var sender sync.WaitGroup
	stream, err := g.conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, rt.method, anySize)
	if err == nil {
		sender.Go(func() {
			if err := g.sendRequests(stream, rt, call.charged(x)); err != nil {
				cancel(err)
			}
		})
		err = forwardResponses(stream, rt, x, call.ticket)
	}
	if cause := context.Cause(ctx); err != nil && cause != nil {
		if _, badRequest := status.FromError(cause); badRequest {
			err = cause
		}
	}
	cancel(nil)
	x.finish(err)
	sender.Wait()
}

// sendRequests returns only the client's faults. Why a send failed is for
// RecvMsg to say.
func (g *Gateway) sendRequests(stream grpc.ClientStream, rt route, source *chargedReader) error {
	requests := newDecoder(source, g.opts.MaxDocumentBytes)
	for {
		request := rt.request.New().Interface()
		err := requests.next(request)
		source.pending = 0
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if !rt.streamsRequests { // exactly one request, which an empty body stands for
			_ = stream.SendMsg(request)
			_ = stream.CloseSend()
			_, _ = io.Copy(io.Discard, source.Reader) // only a read notices the client leaving
			return nil
		}
		if err != nil || stream.SendMsg(request) != nil {
			return stream.CloseSend()
		}
	}
}

func forwardResponses(stream grpc.ClientStream, rt route, x exchange, ticket *share.Ticket) error {
	prefix := `{"result":`
	suffix := "}\n"
	if !rt.streamsResponses {
		prefix = ""
		suffix = "\n"
	}
	for {
		response := rt.response.New().Interface()
		if err := stream.RecvMsg(response); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		document, err := encode(prefix, response, suffix)
		if err != nil {
			return err
		}
		if err := x.send(document); err != nil {
			return err
		}
		ticket.Taken()
	}
}

func (g *Gateway) serveStream(w http.ResponseWriter, r *http.Request, rt route) {
	call := g.begin(r)
	defer call.end()
	x := &httpExchange{Reader: r.Body, w: w, control: http.NewResponseController(w), duplex: r.ContentLength < 0}
	if !x.duplex {
		body, err := call.readBody(w, r, g.opts.MaxDocumentBytes)
		if err != nil {
			x.finish(err)
			return
		}
		x.Reader = bytes.NewReader(body)
	} else {
		_ = x.control.SetReadDeadline(time.Time{})
		_ = x.control.EnableFullDuplex()
		if r.ProtoMajor == 1 {
			w.Header().Set("Connection", "close") // finish may cut the body short
		}
	}
	g.relay(call, rt, x)
}

type httpExchange struct {
	io.Reader
	w       http.ResponseWriter
	control *http.ResponseController
	duplex  bool // the body is still arriving while we answer
	started bool
}

// send makes one HTTP chunk of each document, since etcd3gw parses by chunk.
func (x *httpExchange) send(document []byte) error {
	x.start(http.StatusOK)
	if _, err := x.w.Write(document); err != nil {
		return err
	}
	return x.control.Flush()
}

func (x *httpExchange) finish(err error) {
	if err != nil {
		f := failureOf(err)
		x.start(f.httpStatus())
		_ = x.send(f.inStream())
	}
	if x.duplex {
		_ = x.control.SetReadDeadline(time.Now())
	}
}

func (x *httpExchange) start(code int) {
	if !x.started {
		x.started = true
		x.w.Header().Set("Content-Type", "application/json")
		x.w.WriteHeader(code)
	}
}
