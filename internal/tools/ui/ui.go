// Package ui serves the page of `tenure ui`, and reads a cluster on its behalf.
//
// It promises that it only reads, that it listens only on loopback, and that only
// a browser which was given its link learns anything about the cluster. The page
// needs nothing from elsewhere, and gets no value until the operator asks for it.
package ui

import (
	"context"
	"crypto/rand"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"time"

	"github.com/tenure-db/tenure/internal/tools/probe"
	"github.com/tenure-db/tenure/internal/tools/top"
)

//go:embed page
var files embed.FS

// Options says where to serve, and what to show.
type Options struct {
	// Listen is a loopback host and a port, which may be 0.
	Listen  string
	Targets []probe.Target
	Access  probe.Access
}

// Server serves the page.
type Server struct {
	listener net.Listener
	// secret is new for each run, and is told only to whoever started it.
	secret string

	members   *members
	collector *top.Collector
	doctor    *examiner
}

// Listen opens the port. It does not contact the cluster, which may be down.
// The caller must call Serve.
func Listen(o Options) (*Server, error) {
	host, port, err := net.SplitHostPort(o.Listen)
	if err != nil || !isLoopback(host) {
		return nil, fmt.Errorf("cannot listen on %q: the page is served only on loopback, such as 127.0.0.1:8080; from another machine, use an SSH tunnel", o.Listen)
	}
	if host == "localhost" {
		host = "127.0.0.1" // What the name stands for is up to the resolver.
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(host, port))
	if err != nil {
		return nil, err
	}
	return &Server{
		listener: listener, secret: rand.Text(),
		members: newMembers(o.Targets, o.Access), collector: top.NewCollector(o.Targets, o.Access), doctor: newExaminer(o.Targets, o.Access),
	}, nil
}

// Link returns the address to open. The secret is in its fragment, which a browser
// never sends anywhere.
func (s *Server) Link() string {
	return fmt.Sprintf("http://%s/#secret=%s", s.listener.Addr(), s.secret)
}

// Serve serves until ctx ends.
func (s *Server) Serve(ctx context.Context) error {
	defer s.collector.Close()
	defer s.members.close()
	page, err := fs.Sub(files, "page")
	if err != nil {
		return err
	}
	routes := http.NewServeMux()
	routes.Handle("GET /", http.FileServerFS(page))
	routes.Handle("GET /api/", requireSecret(s.secret, s.api()))
	server := &http.Server{
		Handler:           confine(routes),
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       time.Minute,
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(s.listener) }()
	select {
	case err := <-failed:
		return errors.Join(err, server.Close())
	case <-ctx.Done():
	}
	// Requests end with ctx, but a browser also keeps connections that it has yet to use.
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = server.Shutdown(grace)
	<-failed
	return server.Close()
}
