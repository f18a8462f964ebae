package testbed

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// NewPeer lays out another cluster that has this one's authority and credentials,
// as the two sides of a move do.
func (c *Cluster) NewPeer(options Options) *Cluster {
	c.t.Helper()
	options.TLS = c.CA != nil
	peer := New(c.t, options)
	peer.CA = c.CA
	peer.ClientCert = c.ClientCert
	peer.Username = c.Username
	peer.Password = c.Password
	for _, m := range peer.Members {
		if c.CA != nil {
			m.Cert = c.CA.Issue(m.Name)
		}
	}
	return peer
}

// NewFollower lays out a Tenure cluster that follows this one.
func (c *Cluster) NewFollower(size int, flags ...string) *Cluster {
	c.t.Helper()
	follow := []string{"--follow=" + strings.Join(c.Endpoints(), ",")}
	if c.CA != nil {
		follow = append(follow, "--follow-cacert="+c.CA.File, "--follow-cert="+c.ClientCert.CertFile, "--follow-key="+c.ClientCert.KeyFile)
	}
	if c.Username != "" {
		follow = append(follow, "--follow-user="+c.Username+":"+c.Password)
	}
	return c.NewPeer(Options{Size: size, Flags: append(follow, flags...)})
}

// StartFollower is NewFollower and then Start, so the follower has caught up.
func (c *Cluster) StartFollower(size int, flags ...string) *Cluster {
	c.t.Helper()
	follower := c.NewFollower(size, flags...)
	follower.Start()
	return follower
}

// LaunchMove starts "tenure move" against all members.
func (c *Cluster) LaunchMove(args ...string) *Process {
	c.t.Helper()
	return Launch(c.t, Command(Tenure(c.t), slices.Concat([]string{"move"}, args, c.EtcdctlFlags(c.Endpoints()...))...))
}

// Move runs "tenure move" against all members. An error includes the output.
func (c *Cluster) Move(args ...string) (string, error) {
	c.t.Helper()
	output, err := c.LaunchMove(args...).Output()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, output)
	}
	return output, err
}

// MustMove is Move for a command that has to succeed.
func (c *Cluster) MustMove(args ...string) string {
	c.t.Helper()
	output, err := c.Move(args...)
	must(c.t, err)
	return output
}

// RestoreFrom fills the members' data directories from a new snapshot of another
// cluster. restorer is the etcdutl or etcdctl of this cluster's version.
func (c *Cluster) RestoreFrom(other *Cluster, restorer string, flags ...string) {
	c.t.Helper()
	file := filepath.Join(c.t.TempDir(), "snapshot.db")
	_, err := Run(c.t, Tenure(c.t), append([]string{"snapshot", "save", file}, other.EtcdctlFlags(other.Members[0].ClientURL)...)...)
	must(c.t, err)
	for _, m := range c.Members {
		restore := []string{"snapshot", "restore", file, "--data-dir=" + m.DataDir, "--name=" + m.Name,
			"--initial-cluster=" + c.InitialCluster(), "--initial-advertise-peer-urls=" + m.PeerURL}
		_, err := Run(c.t, restorer, append(restore, flags...)...)
		must(c.t, err)
	}
}

// MoveBack hands over to a fresh etcd of the given size, as an operator would.
func (c *Cluster) MoveBack(size int, server, restorer string, flags ...string) *Cluster {
	c.t.Helper()
	etcd := c.NewPeer(Options{Program: server, Size: size})
	back := c.LaunchMove(append([]string{"back", "--to=" + strings.Join(etcd.Endpoints(), ",")}, flags...)...)
	back.WaitLog("tenure snapshot save")
	etcd.RestoreFrom(c, restorer)
	etcd.Start()
	_, err := back.Output()
	must(c.t, err)
	return etcd
}
