package wire

// JoinKey is the gRPC metadata that turns a MemberAdd into a join. The request
// itself is left empty, so a server that does not know the key adds nobody.
const JoinKey = "tenure-join-bin"

// JoinRequest is the value of JoinKey, as JSON.
type JoinRequest struct {
	Name     string   `json:"name"`
	PeerURLs []string `json:"peerURLs"`
	// DiskID names the data directory that the member is about to create. It
	// tells a repeated request from that of another member of the same name.
	DiskID uint64 `json:"diskID"`
}
