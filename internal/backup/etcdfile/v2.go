package etcdfile

import (
	"encoding/json"
	"slices"
	"strings"
)

// Before 3.6, etcd keeps a second store, for the v2 API, in its log and raft
// snapshots alone. Its own bookkeeping is under /0, and clients' keys under /1.
const v2Keys = "1"

// parseV2Request recognises an entry of the v2 API by its second field, a method's name.
func parseV2Request(data []byte) (isV2, writesKeys bool) {
	f, ok := parseFields(data)
	method := string(f.bytes[v2Method])
	if !ok || method == "" {
		return false, false
	}
	return true, slices.Contains([]string{"PUT", "POST"}, method) && strings.HasPrefix(string(f.bytes[v2Path]), "/"+v2Keys+"/")
}

func v2StoreHasKeys(snapshotData []byte) bool {
	type directory struct{ Children map[string]struct{} }
	var store struct {
		Root struct{ Children map[string]directory }
	}
	return json.Unmarshal(snapshotData, &store) == nil && len(store.Root.Children[v2Keys].Children) > 0
}
