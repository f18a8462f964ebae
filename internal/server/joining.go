package server

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"maps"
	"net"
	"slices"

	"github.com/tenure-db/tenure/internal/address"
	"github.com/tenure-db/tenure/internal/backup/takeover"
	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/server/join"
	"github.com/tenure-db/tenure/internal/server/tlsconf"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/wire"
)

// findCluster tells a member with no data which cluster to found or to enter.
func (s *Server) findCluster(ctx context.Context, member *node.Config) (err error) {
	if len(s.cfg.Joining.URLs) == 0 {
		member.InitialCluster, err = s.cfg.AwaitPeers(ctx, nil, s.log)
		others := maps.Clone(member.InitialCluster)
		delete(others, member.Name)
		member.CheckFounding = func(ctx context.Context) error { return takeover.CheckFounding(ctx, member.DialPeer, others) }
		return err
	}
	member.Join = false
	if s.pod != nil {
		founds, err := s.pod.AwaitTurn(ctx)
		if err != nil {
			return err
		}
		if founds {
			s.foundsInPod = true
			member.InitialCluster = map[string][]string{member.Name: member.PeerURLs}
			// The pods of an earlier installation had the same URLs. Their
			// volumes must not pass for this cluster's.
			member.ClusterToken = rand.Text()
			return nil
		}
	}
	return s.join(ctx, member)
}

// join gets the member its place in the cluster at the URLs of --join.
func (s *Server) join(ctx context.Context, member *node.Config) error {
	options, err := s.joinOptions()
	if err != nil {
		return err
	}
	self := wire.JoinRequest{Name: member.Name, PeerURLs: member.PeerURLs, DiskID: datadir.NewDiskID()}
	admission, err := join.Ask(ctx, options, self)
	if err != nil {
		return err
	}
	s.log.Info("joined the cluster as a learner; it is promoted once it has caught up", "member", fmt.Sprintf("%x", admission.MemberID))
	member.InitialCluster = admission.Peers
	member.Admitted = datadir.Identity{ClusterID: admission.ClusterID, MemberID: admission.MemberID, DiskID: self.DiskID}
	return nil
}

func (s *Server) joinOptions() (_ join.Options, err error) {
	settings := s.cfg.Joining
	if settings.PasswordFile != "" {
		settings.Password, err = config.ReadPassword(settings.PasswordFile)
		if err != nil {
			return join.Options{}, fmt.Errorf("--join-password-file: %w", err)
		}
	}
	certificates, err := s.joinCertificates()
	if err != nil {
		return join.Options{}, fmt.Errorf("TLS for --join: %w", err)
	}
	secure := func(host string) *tls.Config {
		c := certificates.Client(host)
		c.NextProtos = []string{"h2"}
		return c
	}
	// One list may serve every member, so it may name this one.
	others := slices.DeleteFunc(slices.Clone(settings.URLs), func(url string) bool {
		return slices.ContainsFunc(s.cfg.AdvertiseClientURLs, func(own string) bool { return address.Same(own, url) })
	})
	return join.Options{
		URLs: others, User: settings.User, Password: settings.Password, Logger: s.log,
		Dial: func(ctx context.Context, url string) (net.Conn, error) {
			return dialURL(ctx, new(net.Dialer), url, secure)
		},
	}, nil
}

func (s *Server) joinCertificates() (*tlsconf.Source, error) {
	settings := s.cfg.Joining
	own := s.cfg.ClientTLS
	options := tlsconf.Options{
		Side: "join", Logger: s.log,
		TrustedCAFile:  cmp.Or(settings.CAFile, own.TrustedCAFile),
		ClientCertFile: cmp.Or(settings.CertFile, own.ClientCertFile, own.CertFile),
		ClientKeyFile:  cmp.Or(settings.KeyFile, own.ClientKeyFile, own.KeyFile),
		CipherSuites:   s.cfg.CipherSuites, MinVersion: s.cfg.TLSMinVersion, MaxVersion: s.cfg.TLSMaxVersion,
	}
	// Members with --auto-tls share no authority.
	options.SelfSigned = own.Auto && own.CertFile == "" && options.TrustedCAFile == ""
	return tlsconf.Load(options)
}
