package ui

import (
	"crypto/subtle"
	"net/http"
	"net/netip"
	"net/url"
)

// contentPolicy lets the page use only its own files, and forbids it to make
// markup from a string.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

func isLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && ip.IsLoopback()
}

// confine keeps other sites out. One that points its own name at loopback still
// sends that name as the host. The port is not checked, since a tunnel may change it.
func confine(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		h.Set("Content-Security-Policy", contentPolicy)
		h.Set("Cross-Origin-Opener-Policy", "same-origin")
		h.Set("Cross-Origin-Resource-Policy", "same-origin")
		h.Set("Referrer-Policy", "no-referrer")
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Cache-Control", "no-store")
		if !isLoopback((&url.URL{Host: r.Host}).Hostname()) {
			http.Error(w, "This page answers only to localhost or a loopback address.", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// requireSecret keeps out other users of the machine, who can reach the port too.
// The secret comes in a header, because a cookie would go to every port of the host.
func requireSecret(secret string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), []byte("Bearer "+secret)) != 1 {
			respond(w, http.StatusUnauthorized, problem{"Open the whole link that tenure ui printed. Each run has its own."})
			return
		}
		next.ServeHTTP(w, r)
	})
}
