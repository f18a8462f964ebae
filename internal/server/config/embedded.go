package config

import (
	"errors"
	"fmt"
	"path/filepath"
)

// LoadEmbedded reads the settings of a member that runs inside another program.
// Unlike Load it reads no environment, opens only the URLs that it is given,
// logs only warnings and errors by default, and does not guess a data
// directory: dataDir may be empty only if the arguments name one.
func LoadEmbedded(dataDir string, args []string) (*Config, error) {
	l := newLoader()
	usualPeerURLs, _ := reachableAt(l.ListenPeerURLs)
	l.ListenClientURLs = nil
	l.ListenPeerURLs = nil
	l.Log.Level = "warn"
	l.DataDir = dataDir
	if err := l.read(args, nil); err != nil {
		return nil, err
	}
	switch {
	case l.DataDir == "":
		return nil, errors.New("no data directory is given")
	case dataDir != "" && filepath.Clean(l.DataDir) != filepath.Clean(dataDir):
		return nil, fmt.Errorf("the data directory is %q but --data-dir is %q: remove one, or make them agree", dataDir, l.DataDir)
	case l.ListenPeerURLs == nil && (len(l.InitialCluster) > 1 || l.DiscoverySRV != "" || l.Join):
		return nil, errors.New("a member of a cluster of several needs --listen-peer-urls")
	}
	// A member's ID comes from its peer URL, so even one that listens nowhere
	// needs one. With the usual URL, the command can serve the directory later.
	if l.ListenPeerURLs == nil && l.AdvertisePeerURLs == nil && l.InitialCluster == nil {
		l.AdvertisePeerURLs = usualPeerURLs
	}
	if err := l.complete(); err != nil {
		return nil, err
	}
	return &l.Config, nil
}
