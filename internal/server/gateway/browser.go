package gateway

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Allowlist is a list of origins or of host names. One that is empty, or that
// holds "*", allows everything.
type Allowlist []string

// Allows reports whether name is listed, ignoring case.
func (l Allowlist) Allows(name string) bool {
	return l.open() || slices.ContainsFunc(l, func(entry string) bool { return strings.EqualFold(entry, name) })
}

func (l Allowlist) open() bool { return len(l) == 0 || slices.Contains(l, "*") }

// Guard applies the rules for browsers in front of next. It refuses a request
// in clear text whose Host is not among hosts, which defeats DNS rebinding;
// under TLS the certificate does that. It answers CORS requests from origins,
// and refuses calls from the pages of any other.
func Guard(next http.Handler, origins, hosts Allowlist) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if host := (&url.URL{Host: r.Host}).Hostname(); r.TLS == nil && !hosts.Allows(host) {
			http.Error(w, fmt.Sprintf("Host %q is refused as a defence against DNS rebinding. "+
				"Add it to --host-whitelist, or connect with TLS.", host), http.StatusMisdirectedRequest)
			return
		}
		// CORS alone only hides the answer: a page may post plain text, or open
		// a WebSocket, without asking first.
		if from := r.Header.Get("Origin"); from != "" && !origins.Allows(from) && mayCall(r) {
			writeError(w, status.Errorf(codes.PermissionDenied, "origin %q is not listed in --cors", from))
			return
		}
		origin := "*"
		if !origins.open() {
			origin = r.Header.Get("Origin")
			w.Header().Add("Vary", "Origin")
		}
		if origins.Allows(origin) {
			w.Header().Set("Access-Control-Allow-Origin", origin)
			w.Header().Set("Access-Control-Allow-Methods", "POST, GET, OPTIONS, PUT, DELETE")
			w.Header().Set("Access-Control-Allow-Headers", "accept, content-type, authorization, tenure-ttl")
		}
		if r.Method != http.MethodOptions {
			next.ServeHTTP(w, r)
		}
	})
}

// mayCall reports whether r could reach the API, as a probe or a preflight cannot.
func mayCall(r *http.Request) bool {
	safe := r.Method == http.MethodGet || r.Method == http.MethodHead || r.Method == http.MethodOptions
	return !safe || r.Header.Get("Upgrade") != ""
}
