package ui

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/tenure-db/tenure/internal/tools/inspect"
	"github.com/tenure-db/tenure/internal/tools/probe"
	"github.com/tenure-db/tenure/internal/tools/top"
)

const (
	// pageRows is the length of a page of keys, leases or locks.
	pageRows       = 50
	leaseKeysShown = 500
	waitersShown   = 20
	activityRows   = 15
	activityWindow = time.Minute
)

// api returns the routes that the page reads. Each calls only what reads.
func (s *Server) api() http.Handler {
	routes := http.NewServeMux()
	route := func(name string, answer func(context.Context, *query) (any, error)) {
		routes.HandleFunc("GET /api/"+name, func(w http.ResponseWriter, r *http.Request) {
			q := &query{Values: r.URL.Query()}
			result, err := answer(r.Context(), q)
			switch {
			case q.err != nil:
				respond(w, http.StatusBadRequest, problem{q.err.Error()})
			case err != nil:
				respond(w, http.StatusBadGateway, problem{probe.OneLine(err)})
			default:
				respond(w, http.StatusOK, result)
			}
		})
	}
	route("overview", func(ctx context.Context, _ *query) (any, error) { return s.members.look(ctx), nil })
	route("doctor", func(ctx context.Context, q *query) (any, error) {
		return s.doctor.findings(ctx, s.members.look(ctx).answering, q.Has("again"))
	})
	route("activity", s.activity)
	route("leases", s.leases)
	route("lease", s.lease)
	route("locks", s.locks)
	route("keys", s.keys)
	route("history", s.history)
	route("value", s.value)
	return routes
}

type problem struct {
	Error string `json:"error"`
}

func respond(w http.ResponseWriter, code int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(body) // The browser may have moved on.
}

// query reads a request's parameters, and remembers what was wrong with them.
type query struct {
	url.Values
	err error
}

func (q *query) check(err error) { q.err = errors.Join(q.err, err) }

func (q *query) bytes(name string) []byte {
	b, err := inspect.ParseBytes(q.Get(name))
	q.check(err)
	return b
}

func (q *query) key() []byte {
	key := q.bytes("key")
	if len(key) == 0 && q.err == nil {
		q.check(errors.New("a key cannot be empty"))
	}
	return key
}

// from returns the Next of an earlier page.
func (q *query) from() []byte {
	b, err := base64.StdEncoding.DecodeString(q.Get("from"))
	q.check(err)
	return b
}

// revision returns zero for the newest.
func (q *query) revision() int64 {
	text := q.Get("revision")
	revision, err := strconv.ParseInt(text, 10, 64)
	if text != "" && (err != nil || revision < 1) {
		q.check(fmt.Errorf("%.40q is not a revision: give a whole number from 1", text))
	}
	return revision
}

// source returns the member to ask, if the query is sound.
func (s *Server) source(ctx context.Context, q *query) (inspect.Source, error) {
	if q.err != nil {
		return inspect.Source{}, q.err
	}
	return s.members.source(ctx)
}

func (s *Server) activity(ctx context.Context, q *query) (any, error) {
	order, err := top.ParseOrder(q.Get("sort"))
	if err != nil {
		q.check(err)
		return nil, err
	}
	report, err := s.collector.Collect(ctx, activityWindow)
	if errors.Is(err, top.ErrNoAccounts) {
		return map[string]bool{"unavailable": true}, nil
	}
	if err != nil {
		return nil, err
	}
	report.Sort(order)
	return report.First(activityRows), nil
}

func (s *Server) leases(ctx context.Context, q *query) (any, error) {
	wanted := inspect.LeaseQuery{Ended: q.Has("ended"), From: q.from(), Limit: pageRows}
	source, err := s.source(ctx, q)
	if err != nil {
		return nil, err
	}
	return source.Leases(ctx, wanted)
}

func (s *Server) lease(ctx context.Context, q *query) (any, error) {
	id, err := inspect.ParseID(q.Get("id"))
	q.check(err)
	source, err := s.source(ctx, q)
	if err != nil {
		return nil, err
	}
	return source.Lease(ctx, id, leaseKeysShown)
}

func (s *Server) locks(ctx context.Context, q *query) (any, error) {
	wanted := inspect.LockQuery{Prefix: q.bytes("prefix"), From: q.from(), Limit: pageRows, Waiters: waitersShown}
	source, err := s.source(ctx, q)
	if err != nil {
		return nil, err
	}
	return source.Locks(ctx, wanted)
}
