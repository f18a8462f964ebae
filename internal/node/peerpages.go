package node

import (
	"encoding/json"
	"io"
	"net/http"

	"github.com/tenure-db/tenure/internal/version"
)

// peerPages serves what etcd's peer port tells a program that only reads. Patroni
// finds the client URLs this way when DNS lists only the peer URLs.
func (n *Node) peerPages() http.Handler {
	pages := http.NewServeMux()
	pages.HandleFunc("GET /members", n.serveMembers)
	pages.HandleFunc("GET /version", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, version.EtcdJSON)
	})
	return pages
}

func (n *Node) serveMembers(w http.ResponseWriter, _ *http.Request) {
	type listed struct {
		ID        uint64   `json:"id"`
		PeerURLs  []string `json:"peerURLs"`
		IsLearner bool     `json:"isLearner,omitempty"`
		Name      string   `json:"name,omitempty"`
		// ClientURLs is there even if empty, since Patroni fails without it.
		ClientURLs []string `json:"clientURLs"`
	}
	view := n.View()
	if view == nil || len(view.Cluster.Members) == 0 {
		http.Error(w, "the member has not yet joined its cluster", http.StatusServiceUnavailable)
		return
	}
	var members []listed
	for _, m := range view.Cluster.Members {
		members = append(members, listed{m.ID, m.PeerURLs, m.Learner, m.Name, append([]string{}, m.ClientURLs...)})
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Etcd-Cluster-ID", hex(view.Cluster.ID))
	_ = json.NewEncoder(w).Encode(members) // It fails only if the caller has gone.
}
