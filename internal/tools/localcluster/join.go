package localcluster

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// PlanJoiner returns one more member, with the settings of the first and no
// proxy. The caller adds its PeerURL to the cluster, and then calls Join.
func (c *Cluster) PlanJoiner() (*Member, error) {
	addrs, err := FreeAddresses(2)
	if err != nil {
		return nil, err
	}
	first := c.Members[0]
	scheme, _, _ := strings.Cut(first.ClientURL, "://")
	name := fmt.Sprintf("m%d", len(c.Members)+1)
	peerURL := "http://" + addrs[1]
	m := &Member{
		Place: Place{
			Name:           name,
			DataDir:        filepath.Join(c.dir, name),
			ClientURL:      scheme + "://" + addrs[0],
			PeerURL:        peerURL,
			ListenPeerURL:  peerURL,
			InitialCluster: c.Members[len(c.Members)-1].InitialCluster + "," + name + "=" + peerURL,
		},
		LogPath: filepath.Join(c.dir, name+".log"),
		env:     first.env,
	}
	common := slices.DeleteFunc(slices.Clone(first.command), func(word string) bool { return slices.Contains(first.Flags(), word) })
	m.command = slices.Concat(common, m.Flags(), []string{"--initial-cluster-state=existing"})
	return m, nil
}

// Join starts a member that PlanJoiner returned, and makes it one of Members.
func (c *Cluster) Join(m *Member) error {
	if err := m.Start(); err != nil {
		return err
	}
	c.Members = append(c.Members, m)
	return nil
}
