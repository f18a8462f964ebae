// Package version names this release of Tenure and the release of etcd whose
// API it serves.
package version

const (
	// Tenure is the version of this program. The release scripts read it from
	// here, so a binary and its package always agree.
	Tenure = "0.2.0"

	// Etcd is the version reported to clients by Status and /version.
	// Kubernetes turns features on by it, and Patroni splits it into integers,
	// so it must stay a plain major.minor.patch.
	Etcd = "3.7.0"
)

// EtcdJSON is the answer to /version, on the client and the peer ports.
const EtcdJSON = `{"etcdserver":"` + Etcd + `","etcdcluster":"` + Etcd + `","storage":"` + Etcd + `"}`
