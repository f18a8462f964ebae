package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/archive"
	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/rewind"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

type rewindCommand struct {
	*archiveFlags
	connection          *connectionFlags
	goal                *goalFlags
	rewinder            rewind.Rewinder
	from                string
	apply, otherCluster bool
	// clusterID is that of the live cluster.
	clusterID uint64
}

// rewindReport is what the command prints. As with etcdctl, JSON has keys in base64.
type rewindReport struct {
	Revision int64 `json:"revision"`
	// Timeline is set if the revision is not in the source's present history.
	Timeline int             `json:"timeline,omitzero"`
	Changes  []rewind.Change `json:"changes"`
	// Keys counts those that the prefix held at the revision.
	Keys int `json:"keys"`
}

func newRewindCommand() *cobra.Command {
	r := new(rewindCommand)
	cmd := &cobra.Command{
		Use:   "rewind --prefix P (--time T | --revision R) [--from TARGET]",
		Short: "Put the keys under one prefix of a live cluster back as they were",
		Long: `Put the keys under one prefix of a live cluster back as they were.

It shows what would change, and changes nothing without --apply. The past comes
from a backup, or for a revision that is not compacted, from the cluster itself.

It writes one key at a time, and never one that has changed since it looked. If
it is interrupted, run it again. Flags that etcdctl has can be given as its variables.`,
		Example: `  tenure rewind --prefix /app/config/ --revision 81234
  tenure rewind --prefix /registry/configmaps/prod/ --time 10m --from s3://backups/prod --identity backup.key --apply`,
		Args: cobra.NoArgs,
		RunE: r.run,
	}
	r.connection = addClusterFlags(cmd)
	r.archiveFlags = addArchiveFlags(cmd)
	r.addReaderFlags(cmd)
	r.goal = addGoalFlags(cmd)
	f := cmd.Flags()
	f.StringVar(&r.rewinder.Prefix, "prefix", "", "Rewind the keys that begin with this")
	f.StringVar(&r.from, "from", "", "Take the past from this backup: a directory, or s3://BUCKET/PREFIX")
	f.BoolVar(&r.apply, "apply", false, "Make the changes")
	f.BoolVar(&r.otherCluster, "other-cluster", false, "Apply a point that was backed up under another cluster ID, as before a restore or a move")
	f.BoolVar(&r.rewinder.IncludeLeased, "include-leased", false, "Also change keys that have a lease, or had one that is still live")
	return cmd
}

func (r *rewindCommand) run(cmd *cobra.Command, _ []string) error {
	goal, err := r.goal.resolve(cmd)
	switch {
	case err != nil:
		return err
	case r.rewinder.Prefix == "":
		return errors.New("give the keys to rewind with --prefix")
	case goal.Revision == 0 && goal.Time.IsZero():
		return errors.New("give the point to go back to, with --time or --revision")
	case goal.Revision == 0 && r.from == "":
		return errors.New("--time needs --from, because only a backup knows when each revision was made")
	case goal.Timeline != 0 && r.from == "":
		return errors.New("--timeline needs --from, because a cluster has only its own history")
	}
	if err := r.checkFormat(); err != nil {
		return err
	}
	client, err := r.connect(cmd.Context())
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }() // Every write was answered by then.
	report, err := r.plan(cmd, goal)
	if err != nil {
		return err
	}
	if r.apply {
		err = r.applyChanges(cmd, report)
	}
	return errors.Join(r.print(cmd, report, func(w io.Writer) { r.writeReport(w, report) }), err)
}

func (r *rewindCommand) connect(ctx context.Context) (*clientv3.Client, error) {
	config, err := resolveCluster(r.connection)
	if err != nil {
		return nil, err
	}
	config.Context = ctx
	client, err := clientv3.New(*config)
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", strings.Join(config.Endpoints, ","), err)
	}
	// This comes before a backup is fetched. Unlike the client's own calls, it fails at once, with the cause.
	ctx, cancel := context.WithTimeout(ctx, r.connection.spec.RequestTimeout)
	defer cancel()
	response, err := pb.NewKVClient(client.ActiveConnection()).Range(ctx, &pb.RangeRequest{Key: []byte(r.rewinder.Prefix), CountOnly: true})
	if err != nil {
		_ = client.Close() // Nothing was written through it.
		return nil, fmt.Errorf("read from %s: %s", strings.Join(config.Endpoints, ","), probe.Cause(err))
	}
	r.clusterID = response.GetHeader().GetClusterId()
	r.rewinder.KV = client
	r.rewinder.Timeout = r.connection.spec.RequestTimeout
	return client, nil
}

func (r *rewindCommand) plan(cmd *cobra.Command, goal archive.Goal) (report rewindReport, err error) {
	report.Revision = goal.Revision
	past := r.rewinder.History(goal.Revision)
	if cmd.Flags().Changed("from") {
		reader, err := r.reader(cmd, r.from)
		if err != nil {
			return report, err
		}
		rebuilt, err := reader.Rebuild(cmd.Context(), goal)
		if err != nil {
			return report, err
		}
		defer rebuilt.Close()
		printWarnings(cmd, rebuilt.Warnings)
		if err := r.checkCluster(cmd, rebuilt); err != nil {
			return report, err
		}
		report.Revision = rebuilt.Revision
		if rebuilt.Superseded {
			report.Timeline = rebuilt.Timeline
			printWarnings(cmd, []string{"the source's history has changed since this point, so name it by --from with " + report.flags()})
		}
		past = func(ctx context.Context, visit func(*mvccpb.KeyValue)) error {
			return rebuilt.EachKey(ctx, []byte(r.rewinder.Prefix), visit)
		}
	}
	report.Changes, err = r.rewinder.Plan(cmd.Context(), func(ctx context.Context, visit func(*mvccpb.KeyValue)) error {
		return past(ctx, func(kv *mvccpb.KeyValue) {
			report.Keys++
			visit(kv)
		})
	})
	return report, err
}

// checkCluster keeps a mistyped target or endpoint from replacing one cluster's keys with another's.
func (r *rewindCommand) checkCluster(cmd *cobra.Command, rebuilt *archive.Rebuilt) error {
	if rebuilt.ClusterID == r.clusterID || r.otherCluster {
		return nil
	}
	text := fmt.Sprintf("the point is of cluster %x, and this is cluster %x: if that is meant, give --other-cluster", rebuilt.ClusterID, r.clusterID)
	if r.apply {
		return errors.New(text)
	}
	printWarnings(cmd, []string{text})
	return nil
}

func (r *rewindCommand) applyChanges(cmd *cobra.Command, report rewindReport) error {
	planned := report.count(rewind.Planned)
	progress := backup.Progress(func(step string, done, total int64) {
		cmd.PrintErrf("%s: %d of %d keys\n", step, done, total)
	}).Every(time.Second)
	step := fmt.Sprint("rewinding to revision ", report.Revision)
	err := r.rewinder.Apply(cmd.Context(), report.Changes, func(done int) { progress(step, int64(done), int64(planned)) })
	if err != nil && cmd.Context().Err() != nil {
		err = errors.New("interrupted")
	}
	if err != nil {
		return fmt.Errorf("%w; to finish, run it again with %s", err, report.flags())
	}
	if conflicts := report.count(rewind.Conflict); conflicts > 0 {
		return fmt.Errorf("left %s alone, which someone else wrote meanwhile", english.Plural(conflicts, "key", ""))
	}
	return nil
}

// flags returns those that name the point again.
func (r rewindReport) flags() string {
	if r.Timeline != 0 {
		return fmt.Sprintf("--revision %d --timeline %d", r.Revision, r.Timeline)
	}
	return fmt.Sprint("--revision ", r.Revision)
}

func (r rewindReport) count(outcome rewind.Outcome) (n int) {
	for _, change := range r.Changes {
		if change.Outcome == outcome {
			n++
		}
	}
	return n
}

func (r *rewindCommand) writeReport(w io.Writer, report rewindReport) {
	for _, change := range report.Changes {
		key := probe.Printable(string(change.Key))
		switch {
		case change.Outcome == rewind.Planned && r.apply:
			fmt.Fprintf(w, "%-6s %s (unfinished)\n", change.Action, key)
		case change.Outcome == rewind.Planned || change.Outcome == rewind.Applied:
			fmt.Fprintf(w, "%-6s %s\n", change.Action, key)
		default:
			fmt.Fprintf(w, "%-6s %s (%s)\n", "skip", key, change.Outcome)
		}
	}
	planned := report.count(rewind.Planned)
	applied := report.count(rewind.Applied)
	switch {
	case len(report.Changes) == 0 && report.Keys == 0:
		fmt.Fprintf(w, "No key begins with %q, now or at revision %d.\n", r.rewinder.Prefix, report.Revision)
	case len(report.Changes) == 0:
		fmt.Fprintf(w, "The prefix is as it was at revision %d.\n", report.Revision)
	case r.apply && planned > 0:
		fmt.Fprintf(w, "Stopped with %s back at revision %d, and %d unfinished.\n", english.Plural(applied, "key", ""), report.Revision, planned)
	case r.apply:
		fmt.Fprintf(w, "Put %s back to revision %d, and skipped %d.\n", english.Plural(applied, "key", ""), report.Revision, len(report.Changes)-applied-planned)
	default:
		fmt.Fprintf(w, "Nothing was changed. With --apply, %s would go back to revision %d.\n", english.Plural(planned, "key", ""), report.Revision)
	}
}
