package server

import (
	"errors"
	"net/http"
	"net/url"
	"strings"
)

const profilesPath = "/debug/pprof/"

// profileHandler returns what serves profilesPath, or nil unless it is enabled.
//
// Importing net/http/pprof puts the profiles on the process's default mux, which
// a program that embeds a member may be serving to the world. So that import is
// left to the program, and the handlers are picked up from where it puts them.
func profileHandler(enabled bool) (http.Handler, error) {
	if !enabled {
		return nil, nil
	}
	mux := http.NewServeMux()
	for _, name := range []string{"", "cmdline", "profile", "symbol", "trace"} {
		path := profilesPath + name
		handler, pattern := http.DefaultServeMux.Handler(&http.Request{Method: http.MethodGet, URL: &url.URL{Path: path}})
		if !strings.HasSuffix(pattern, path) {
			return nil, errors.New("--enable-pprof needs the program to import net/http/pprof")
		}
		mux.Handle(path, handler)
	}
	return mux, nil
}
