package serving_test

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// port is a member whose client port takes both clear text and TLS.
type port struct {
	*testbed.Member
	t  *testing.T
	ca *testbed.CA
}

func startPort(t *testing.T, memoryLimit string, flags ...string) port {
	c := testbed.New(t, testbed.Options{Flags: flags})
	p := port{Member: c.Members[0], t: t, ca: testbed.NewCA(t)}
	cert := p.ca.Issue("server")
	p.Env = []string{"GOMEMLIMIT=" + memoryLimit}
	p.Flags = append(p.Flags, "--enable-pprof", "--cert-file="+cert.CertFile, "--key-file="+cert.KeyFile,
		"--listen-client-urls="+p.ClientURL+",https://"+hostOf(p.ClientURL))
	c.Start()
	return p
}

// dial connects, under TLS if any protocols are offered.
func (p port) dial(protocols ...string) net.Conn {
	conn := dialRaw(p.t, p.ClientURL)
	if len(protocols) == 0 {
		return conn
	}
	settings := p.ca.ClientTLS()
	settings.ServerName = "127.0.0.1"
	settings.NextProtos = protocols
	return tls.Client(conn, settings)
}

// h2 is an HTTP/2 connection that is driven frame by frame. A write that fails
// shows at the next read.
type h2 struct{ *http2.Framer }

func openH2(conn net.Conn, settings ...http2.Setting) h2 {
	_, _ = io.WriteString(conn, http2.ClientPreface)
	c := h2{http2.NewFramer(conn, conn)}
	c.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	_ = c.WriteSettings(settings...)
	return c
}

// request opens a stream. The fields after the path are names and values in turn.
func (c h2) request(stream uint32, method, path string, fields ...string) {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	fields = append([]string{":method", method, ":scheme", "https", ":authority", "x", ":path", path}, fields...)
	for i := 0; i < len(fields); i += 2 {
		_ = encoder.WriteField(hpack.HeaderField{Name: fields[i], Value: fields[i+1], Sensitive: true})
	}
	first := block.Next(frameBytes)
	_ = c.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: first, EndHeaders: block.Len() == 0, EndStream: method == "GET"})
	for block.Len() > 0 {
		next := block.Next(frameBytes)
		_ = c.WriteContinuation(stream, block.Len() == 0, next)
	}
}

const frameBytes = 16 << 10

// sync reports whether the server has read all that was sent, and still listens.
func (c h2) sync() bool {
	_ = c.WritePing(false, [8]byte{})
	for {
		frame, err := c.ReadFrame()
		if err != nil {
			return false
		}
		if ping, ok := frame.(*http2.PingFrame); ok && ping.IsAck() {
			return true
		}
	}
}

// fillBuffers sends the largest frame that the server accepts, of a kind that
// it ignores, and a request whose headers are nearly at their limit.
func (c h2) fillBuffers() bool {
	largest := uint32(frameBytes)
	frame, err := c.ReadFrame()
	if err != nil {
		return false
	}
	if size, ok := frame.(*http2.SettingsFrame).Value(http2.SettingMaxFrameSize); ok {
		largest = size
	}
	_ = c.WriteRawFrame(0xee, 0, 0, make([]byte, largest))
	c.request(1, "GET", "/version", "padding", strings.Repeat("~", 60<<10))
	return c.sync()
}

// nextStatus returns the status of the next answer to begin.
func (c h2) nextStatus(t *testing.T) string {
	t.Helper()
	for {
		frame, err := c.ReadFrame()
		if err != nil {
			t.Fatal(err)
		}
		if headers, ok := frame.(*http2.MetaHeadersFrame); ok {
			return headers.PseudoValue("status")
		}
	}
}

// awaitEnd reads, and answers nothing, until the server closes the connection.
func (c h2) awaitEnd(t *testing.T) (reason string, pinged bool) {
	t.Helper()
	for {
		frame, err := c.ReadFrame()
		if os.IsTimeout(err) {
			t.Fatal("the connection is still open")
		}
		switch frame := frame.(type) {
		case nil:
			return reason, pinged
		case *http2.GoAwayFrame:
			reason = string(frame.DebugData())
		case *http2.PingFrame:
			pinged = pinged || !frame.IsAck()
		}
	}
}

func askHTTP1(conn net.Conn, padding int) bool {
	_, _ = io.WriteString(conn, "GET /version HTTP/1.1\r\nHost: x\r\nPadding: "+strings.Repeat("x", padding)+"\r\n\r\n")
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
}
