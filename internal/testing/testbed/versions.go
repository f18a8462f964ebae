package testbed

import (
	"path/filepath"
	"testing"
)

var (
	etcd35    = reference("etcd35", "etcd", "go.etcd.io/etcd/server/v3")
	etcdutl35 = reference("etcd35", "etcdutl", "go.etcd.io/etcd/etcdutl/v3")
	etcd36    = reference("etcd36", "etcd", "go.etcd.io/etcd/server/v3")
	etcdutl36 = reference("etcd36", "etcdutl", "go.etcd.io/etcd/etcdutl/v3")
)

// Etcd35 returns the path of the etcd server that tools/etcd35/go.mod pins. Only
// tests with the build tag "clients" may call it, since its first build is slow.
func Etcd35(t testing.TB) string { t.Helper(); return built(t, etcd35) }

// Etcd36 is Etcd35 for tools/etcd36/go.mod.
func Etcd36(t testing.TB) string { t.Helper(); return built(t, etcd36) }

// EtcdVersion is one minor version of etcd.
type EtcdVersion struct {
	// Name is like "3.5".
	Name string
	// Server is the path of its server.
	Server string
	// Restorer is the path of its tool that has `snapshot restore`.
	Restorer string
}

// EtcdVersions returns etcd 3.4, 3.5, 3.6 and 3.7. Only tests with the build tag
// "clients" may call it.
func EtcdVersions(t testing.TB) []EtcdVersion {
	t.Helper()
	return []EtcdVersion{
		{"3.4", Etcd34(t), filepath.Join(filepath.Dir(Etcd34(t)), "etcdctl")},
		{"3.5", Etcd35(t), built(t, etcdutl35)},
		{"3.6", Etcd36(t), built(t, etcdutl36)},
		{"3.7", Etcd(t), Etcdutl(t)},
	}
}
