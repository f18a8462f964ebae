package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tenure-db/tenure/internal/address"
)

// Following holds the settings of a move or a standby.
type Following struct {
	// URLs are client URLs of the source, or empty.
	URLs    []string
	Standby bool
	// The rest also serves for a cluster that this one hands over to, and so needs no
	// URLs. User is empty, or comes with exactly one of Password and PasswordFile.
	User, Password, PasswordFile string
	CAFile, CertFile, KeyFile    string
}

func (d *draft) followSettings() []setting {
	f := &d.Following
	return []setting{
		{"follow", advertisedURLs(&f.URLs), "", "Client URLs of an etcd or Tenure cluster that this one copies and then tracks, passing writes to it, until tenure move cutover. The members must start empty. It has no effect after a cutover."},
		{"standby", boolean(&f.Standby), "false", "With --follow, refuse writes instead of passing them on."},
		{"follow-user", text(&f.User), "", "User for the cluster that this one follows or hands over to, as NAME:PASSWORD, or as NAME with --follow-password-file. It needs the root role."},
		{"follow-password-file", path(&f.PasswordFile), "", "File that holds the password of --follow-user."},
		{"follow-cacert", path(&f.CAFile), "", "Authorities that sign that cluster's certificates. Defaults to the system's."},
		{"follow-cert", path(&f.CertFile), "", "Certificate shown to that cluster."},
		{"follow-key", path(&f.KeyFile), "", "Key of --follow-cert."},
	}
}

func (d *draft) checkFollowing() error {
	f := &d.Following
	f.User, f.Password, _ = strings.Cut(f.User, ":")
	for _, source := range f.URLs {
		if slices.ContainsFunc(d.AdvertiseClientURLs, func(own string) bool { return address.Same(own, source) }) {
			return fmt.Errorf("--follow names this member's own client URL %s", source)
		}
	}
	switch {
	case f.Standby && len(f.URLs) == 0:
		return errors.New("--standby needs --follow")
	case d.HoldFormat && len(f.URLs) > 0:
		return errors.New("--follow needs the newest format, so it cannot be used with --hold-format")
	case (f.CertFile == "") != (f.KeyFile == ""):
		return errors.New("--follow-cert and --follow-key must be set together")
	}
	return checkLogin("follow", f.User, f.Password, f.PasswordFile)
}

// ParseClientURLs reads a list of URLs as --follow does.
func ParseClientURLs(list string) (urls []string, err error) {
	err = advertisedURLs(&urls).set(list)
	return urls, err
}
