package main

import (
	"cmp"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"filippo.io/age"
	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tenure-db/tenure/internal/archive"
	"github.com/tenure-db/tenure/internal/archive/target"
	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// archiveFlags are the flags of every command that uses a backup.
type archiveFlags struct {
	s3                                   target.S3Options
	accessKeyFile, secretKeyFile, caFile string
	workDir, format                      string
	identityFiles                        []string
}

func addArchiveFlags(cmd *cobra.Command) *archiveFlags {
	a := new(archiveFlags)
	f := cmd.Flags()
	f.StringVar(&a.s3.Endpoint, "s3-endpoint", "", "The S3 server's URL (default $AWS_ENDPOINT_URL_S3, $AWS_ENDPOINT_URL, or Amazon's)")
	f.StringVar(&a.s3.Region, "s3-region", "", "The bucket's region (default $AWS_REGION, $AWS_DEFAULT_REGION, or what the server says)")
	f.StringVar(&a.caFile, "s3-cacert", "", "Trust S3 servers signed by this CA (default $AWS_CA_BUNDLE, or the system's)")
	f.StringVar(&a.accessKeyFile, "s3-access-key-file", "", "Read the access key from this file, not from $AWS_ACCESS_KEY_ID")
	f.StringVar(&a.secretKeyFile, "s3-secret-key-file", "", "Read the secret key from this file, not from $AWS_SECRET_ACCESS_KEY")
	f.StringVarP(&a.format, "write-out", "w", "", "Output format: simple or json (default $ETCDCTL_WRITE_OUT, or simple)")
	return a
}

func (a *archiveFlags) addWorkDirFlag(cmd *cobra.Command) {
	cmd.Flags().StringVar(&a.workDir, "work-dir", "", "Where to keep temporary files, the largest of which is a snapshot (default $TMPDIR, or /tmp)")
}

// addReaderFlags adds the flags for reading what is in a backup's files.
func (a *archiveFlags) addReaderFlags(cmd *cobra.Command) {
	a.addWorkDirFlag(cmd)
	a.addIdentityFlag(cmd)
}

func (a *archiveFlags) addIdentityFlag(cmd *cobra.Command) {
	cmd.Flags().StringArrayVar(&a.identityFiles, "identity", nil, "A file of age private keys, for an encrypted backup. May be repeated")
}

func (a *archiveFlags) checkFormat() error {
	a.format = cmp.Or(a.format, os.Getenv("ETCDCTL_WRITE_OUT"), "simple")
	if a.format != "simple" && a.format != "table" && a.format != "json" {
		return fmt.Errorf("unknown output format %q: choose simple or json", a.format)
	}
	return nil
}

func (a *archiveFlags) checkWorkDir() error {
	file, err := feed.CreateUnnamed(a.workDir)
	if err != nil {
		return fmt.Errorf("--work-dir: %w", err)
	}
	return file.Close()
}

// open checks the flags, and returns the target.
func (a *archiveFlags) open(location string) (target.Target, error) {
	if err := a.checkFormat(); err != nil {
		return nil, err
	}
	return target.Open(location, a.s3Options)
}

// s3Options fills in from files and variables what the flags left out.
func (a *archiveFlags) s3Options() (o target.S3Options, err error) {
	o.Endpoint = cmp.Or(a.s3.Endpoint, variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"))
	o.Region = cmp.Or(a.s3.Region, variable("AWS_REGION"), variable("AWS_DEFAULT_REGION"))
	o.AccessKey = variable("AWS_ACCESS_KEY_ID")
	o.SecretKey = variable("AWS_SECRET_ACCESS_KEY")
	o.SessionToken = variable("AWS_SESSION_TOKEN")
	if a.accessKeyFile != "" {
		o.SessionToken = "" // It belongs to the other key.
		o.AccessKey, err = readText(a.accessKeyFile)
		if err != nil {
			return o, fmt.Errorf("--s3-access-key-file: %w", err)
		}
	}
	if a.secretKeyFile != "" {
		o.SecretKey, err = readText(a.secretKeyFile)
		if unread, ok := errors.AsType[*fs.PathError](err); ok {
			err = unread.Err // What was given as a path may be the key itself.
		}
		if err != nil {
			return o, fmt.Errorf("--s3-secret-key-file: %w", err)
		}
	}
	if path := cmp.Or(a.caFile, variable("AWS_CA_BUNDLE")); path != "" {
		certificates, err := readText(path)
		if err != nil {
			return o, fmt.Errorf("the S3 server's CA: %w", err)
		}
		o.RootCAs = x509.NewCertPool()
		if !o.RootCAs.AppendCertsFromPEM([]byte(certificates)) {
			return o, fmt.Errorf("the S3 server's CA: %s holds no certificate", path)
		}
	}
	return o, nil
}

// variable drops the newline that a Secret made from a file so often has.
func variable(name string) string { return strings.TrimSpace(os.Getenv(name)) }

// readText reads a small file as an editor may have saved it, and trims each line.
func readText(path string) (string, error) {
	if strings.Contains(path, "AGE-SECRET-KEY-") {
		return "", errors.New("give the name of a file, not a private key")
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	var text strings.Builder
	for line := range strings.Lines(strings.ReplaceAll(string(data), "\r", "\n")) {
		if line = strings.TrimSpace(line); line != "" {
			text.WriteString(line + "\n")
		}
	}
	return strings.TrimSpace(text.String()), err
}

// reader is open for a command that has the reader's flags.
func (a *archiveFlags) reader(cmd *cobra.Command, location string) (r *archive.Reader, err error) {
	r = &archive.Reader{Dir: a.workDir, Progress: snapshotProgress(cmd)}
	r.Target, err = a.open(location)
	if err != nil {
		return nil, err
	}
	for _, path := range a.identityFiles {
		text, err := readText(path)
		if err != nil {
			return nil, fmt.Errorf("--identity: %w", err)
		}
		identities, err := age.ParseIdentities(strings.NewReader(text))
		if err != nil {
			// The library's message may quote a part of the key.
			return nil, fmt.Errorf("--identity: %s must hold age private keys, one to a line, each beginning AGE-SECRET-KEY-", path)
		}
		r.Identities = append(r.Identities, identities...)
	}
	return r, a.checkWorkDir()
}

// print writes a result as JSON, or has text write it.
func (a *archiveFlags) print(cmd *cobra.Command, result any, text func(io.Writer)) error {
	if a.format == "json" {
		return json.NewEncoder(cmd.OutOrStdout()).Encode(result)
	}
	var page strings.Builder
	text(&page)
	_, err := io.WriteString(cmd.OutOrStdout(), page.String())
	return err
}

func printWarnings(cmd *cobra.Command, warnings []string) {
	for _, warning := range warnings {
		cmd.PrintErrln("warning:", probe.Printable(warning))
	}
}
