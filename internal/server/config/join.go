package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
)

// maxPasswordFileBytes keeps a wrong path, such as a device's, from being read without end.
const maxPasswordFileBytes = 4096

// Joining holds the settings by which a member with no data enters a cluster by itself.
type Joining struct {
	// URLs are client URLs of the cluster. If there are none, the rest is unused.
	URLs []string
	// User is empty, or comes with exactly one of Password and PasswordFile.
	User, Password, PasswordFile string
	// Each of these files defaults to the one in Config.ClientTLS.
	CAFile, CertFile, KeyFile string
}

func (d *draft) joinSettings() []setting {
	j := &d.Joining
	return []setting{
		{"join", advertisedURLs(&j.URLs), "", "Client URLs of a cluster that this member enters by itself while its data directory is empty, in place of --initial-cluster. It replaces a member of its name that is down."},
		{"join-user", text(&j.User), "", "User for --join, as NAME:PASSWORD, or as NAME with --join-password-file. It needs the root role."},
		{"join-password-file", path(&j.PasswordFile), "", "File that holds the password of --join-user."},
		{"join-cacert", path(&j.CAFile), "", "Authorities that sign the certificates at the URLs of --join. Defaults to --trusted-ca-file, or else to the system's."},
		{"join-cert", path(&j.CertFile), "", "Certificate shown at the URLs of --join. Defaults to --client-cert-file, or else to --cert-file."},
		{"join-key", path(&j.KeyFile), "", "Key of --join-cert."},
		{"statefulset", text(&d.StatefulSet), "", "StatefulSet of which this member is a pod, with --join. The pods then found their cluster once, and follow the number of replicas. The Helm chart sets it."},
	}
}

// mayHoldPassword reports whether a setting's value must stay out of messages.
func mayHoldPassword(name string) bool { return name == "join-user" || name == "follow-user" }

func (d *draft) checkJoining() error {
	j := &d.Joining
	j.User, j.Password, _ = strings.Cut(j.User, ":")
	if len(j.URLs) > 0 && (len(d.InitialCluster) > 1 || d.DiscoverySRV != "") {
		d.warnf("with --join, this member founds no cluster, and ignores --initial-cluster and --discovery-srv")
	}
	switch {
	case (j.CertFile == "") != (j.KeyFile == ""):
		return errors.New("--join-cert and --join-key must be set together")
	case d.StatefulSet != "" && len(j.URLs) == 0:
		return errors.New("--statefulset needs --join")
	}
	return checkLogin("join", j.User, j.Password, j.PasswordFile)
}

// checkLogin checks the settings --PREFIX-user and --PREFIX-password-file.
func checkLogin(prefix, user, password, passwordFile string) error {
	switch {
	case password != "" && passwordFile != "":
		return fmt.Errorf("give the password either in --%[1]s-user or in --%[1]s-password-file", prefix)
	case (user == "") != (password == "" && passwordFile == ""):
		return fmt.Errorf("--%[1]s-user needs a name and a password: use NAME:PASSWORD, or NAME and --%[1]s-password-file", prefix)
	}
	return nil
}

// ReadPassword returns the password in a file, less the byte order mark and the
// line end that an editor or echo may have added.
func ReadPassword(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(file, maxPasswordFileBytes+1))
	if err != nil {
		return "", err
	}
	password := bytes.TrimRight(bytes.TrimPrefix(content, []byte("\ufeff")), "\r\n")
	if len(password) == 0 || len(content) > maxPasswordFileBytes || bytes.ContainsAny(password, "\n\x00") {
		return "", fmt.Errorf("%s must hold a password, on one line of UTF-8", path)
	}
	return string(password), nil
}
