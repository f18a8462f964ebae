package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tenure-db/tenure/internal/address"
	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/server/config"
)

const defaultRestorePeerURL = "http://localhost:2380"

// snapshotRestore takes the flags of `etcdutl snapshot restore`.
type snapshotRestore struct {
	options           backup.RestoreOptions
	cluster, peerURLs string
	markCompacted     bool
}

func newSnapshotRestoreCommand() *cobra.Command {
	r := new(snapshotRestore)
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Write a member's data directory from a snapshot of Tenure or of etcd 3.4 to 3.7",
		Example: `  tenure snapshot restore backup.db --data-dir /var/lib/tenure/data

  # One of three members. Run it for each, with the same file.
  tenure snapshot restore backup.db --data-dir /var/lib/tenure/data --name a \
    --initial-cluster a=https://a:2380,b=https://b:2380,c=https://c:2380 \
    --bump-revision 1000000000 --mark-compacted`,
		Args: oneSnapshotFile,
		RunE: r.run,
	}
	r.addFlags(cmd.Flags())
	return cmd
}

func (r *snapshotRestore) addFlags(f *pflag.FlagSet) {
	f.StringVar(&r.options.DataDir, "data-dir", "", "Directory to write, which must be empty or missing (default NAME.etcd)")
	f.StringVar(&r.options.WALDir, "wal-dir", "", "The --wal-dir that the member will run with, if any")
	f.StringVar(&r.options.Name, "name", "default", "This member's name")
	f.StringVar(&r.cluster, "initial-cluster", "", "Every member of the new cluster, as NAME=PEER_URL (default this member alone)")
	f.StringVar(&r.options.ClusterToken, "initial-cluster-token", "etcd-cluster", "Sets the new cluster's IDs apart from those of others")
	f.StringVar(&r.peerURLs, "initial-advertise-peer-urls", "", "This member's peer URLs (default those in --initial-cluster, or "+defaultRestorePeerURL+")")
	f.BoolVar(&r.options.SkipHashCheck, "skip-hash-check", false, "Accept a file without a valid checksum, such as member/snap/db from etcd's data directory")
	f.Int64Var(&r.options.BumpRevision, "bump-revision", 0, "Add this to the revision, so that it does not go backwards for clients. Needs --mark-compacted")
	f.BoolVar(&r.markCompacted, "mark-compacted", false, "Compact up to the bumped revision, so that watchers start afresh. Needs --bump-revision")
	f.Uint64("initial-memory-map-size", 0, "Ignored: Tenure maps no files")
}

// complete checks the flags, and returns the options, less the snapshot's path.
func (r *snapshotRestore) complete(cmd *cobra.Command) (o backup.RestoreOptions, err error) {
	o = r.options
	o.Progress = snapshotProgress(cmd)
	o.DataDir = cmp.Or(o.DataDir, o.Name+".etcd")
	if o.BumpRevision < 0 {
		return o, errors.New("--bump-revision cannot be negative")
	}
	if (o.BumpRevision > 0) != r.markCompacted {
		return o, errors.New("--bump-revision and --mark-compacted go together: give both or neither")
	}
	o.InitialCluster, err = r.members()
	return o, err
}

func (r *snapshotRestore) run(cmd *cobra.Command, args []string) error {
	o, err := r.complete(cmd)
	if err != nil {
		return err
	}
	o.Snapshot = args[0]
	restored, err := backup.Restore(cmd.Context(), o)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "Restored revision %d into %s, as member %x of cluster %x\n",
		restored.Revision, o.DataDir, restored.MemberID, restored.ClusterID)
	return err
}

func (r *snapshotRestore) members() (map[string][]string, error) {
	const key = "self"
	urls := strings.Split(cmp.Or(r.peerURLs, defaultRestorePeerURL), ",")
	own, err := config.ParseCluster(key + "=" + strings.Join(urls, ","+key+"="))
	if err != nil {
		return nil, fmt.Errorf("--initial-advertise-peer-urls: %w", err)
	}
	if r.cluster == "" {
		return map[string][]string{r.options.Name: own[key]}, nil
	}
	members, err := config.ParseCluster(r.cluster)
	if err != nil {
		return nil, fmt.Errorf("--initial-cluster: %w", err)
	}
	if listed, ok := members[r.options.Name]; ok && r.peerURLs != "" && !address.SameSet(listed, own[key]) {
		return nil, fmt.Errorf("--initial-cluster gives %q the peer URLs %s, but --initial-advertise-peer-urls is %s",
			r.options.Name, strings.Join(listed, ","), r.peerURLs)
	}
	return members, nil
}
