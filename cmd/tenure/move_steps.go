package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// requestLife keeps a request that found no leader from taking effect much later.
const requestLife = time.Minute

func ignoreStatus(*adminpb.MoveStatus) {}

func newMoveCutoverCommand() *cobra.Command {
	r := &adminpb.MoveRequest{Action: state.AskCutover, TimeoutNanos: int64(requestLife)}
	cmd := &cobra.Command{
		Use:   "cutover",
		Short: "Fence the source, and take over from it",
		Long: `Fence the source, and take over from it.

It checks both clusters, holds writes for a moment, and switches. The cluster does
the work, so it happens wholly or not at all, whoever dies meanwhile.

With --force it takes over from a source that is gone, and fences nothing. Writes
that had not been copied are lost, and the source must never serve again.`,
		Example: `  tenure move cutover --endpoints https://tenure-0:2379
  tenure move cutover --force`,
	}
	f := cmd.Flags()
	f.BoolVar(&r.IgnoreStragglers, "ignore-stragglers", false, "Go on although clients still use the source directly. Their writes will fail")
	f.BoolVar(&r.Force, "force", false, "Take over from a source that is gone, or thaw a cluster whose standby vanished in a cutover")
	f.Int64Var(&r.BumpRevision, "bump-revision", 1_000_000_000, "With --force, raise the revision by this much, past any that the source can have handed out")
	return withMoveClient(cmd, func(ctx context.Context, c *moveClient) error {
		if r.BumpRevision < 1 {
			return errors.New("--bump-revision must be at least 1")
		}
		before, err := c.status(ctx)
		if err != nil {
			return err
		}
		s, err := c.request(ctx, r, ignoreStatus)
		switch {
		case err != nil:
			return err
		case r.Force && before.Mode == state.Frozen.String():
			c.say("This cluster takes writes again. Its standby may have taken over too, and must not be used again.")
		case r.Force:
			c.sayWhatWasLost(s)
		default:
			c.say("This cluster has taken over at revision %d, and nothing was lost.", s.SwitchedRevision)
			c.say("Next: %s", nextStep(s))
		}
		return nil
	})
}

func (c *moveClient) sayWhatWasLost(s *adminpb.MoveStatus) {
	c.say("This cluster was promoted by force. It has the source's history up to revision %d.", s.SwitchedRevision)
	if s.LevelUnixNanos != 0 {
		c.say("Lost: any write or lease that the source acknowledged after %s.", describeTime(s.LevelUnixNanos))
	} else {
		c.say("Lost: any write or lease that the source acknowledged after that revision.")
	}
	if missing := s.SourceRevision - s.SwitchedRevision; missing > 0 {
		c.say("That is at least %d revisions: the source was last seen at %d.", missing, s.SourceRevision)
	}
	c.say("The revision is now %d and compacted, so watchers will list again. Every lease has its whole TTL.", s.Revision)
	c.say("The source was not fenced. Keep it stopped, or both clusters will take writes.")
}

func newMoveFinishCommand() *cobra.Command {
	r := &adminpb.MoveRequest{Action: state.AskFinish, TimeoutNanos: int64(requestLife)}
	cmd := &cobra.Command{
		Use:   "finish",
		Short: "End the guard on inherited leases, once the old source is stopped",
		Long: `End the guard on inherited leases, once the old source is stopped.

A fenced etcd still renews leases, so after a cutover a lease that came from it
expires only when etcd agrees. Stop every member of it for good, and then run this.`,
	}
	cmd.Flags().BoolVar(&r.Force, "force", false, "Go on although the old source still answers. A client left on it could then hold a lock together with another")
	return withMoveClient(cmd, func(ctx context.Context, c *moveClient) error {
		s, err := c.request(ctx, r, ignoreStatus)
		if err != nil {
			return err
		}
		if s.SourceRevision > s.SwitchedRevision {
			c.say("The old source's fence was lifted, and it went on from revision %d to %d or beyond. This cluster lacks those writes, so keep the source's data.",
				s.SwitchedRevision, s.SourceRevision)
		}
		c.say("The move is finished. The --follow flags have no effect any more, and can be removed.")
		return nil
	})
}

type moveBack struct {
	to            string
	pause, cancel bool
	timeout       time.Duration
}

func newMoveBackCommand() *cobra.Command {
	b := &moveBack{}
	cmd := &cobra.Command{
		Use:   "back --to URLS",
		Short: "Bring a fresh etcd level with this cluster, and hand over to it",
		Long: `Bring a fresh etcd level with this cluster, and hand over to it.

Run this first. While it waits, take a snapshot of this cluster, restore it with
etcdutl, and start that etcd where no client reaches it. This cluster replays its
later revisions there, hands over, and then follows etcd, so that clients can be
pointed at it one at a time. Members reach it with their --follow-user,
--follow-cacert, --follow-cert and --follow-key.`,
		Example: `  tenure move back --to https://etcd-0:2379,https://etcd-1:2379,https://etcd-2:2379
  tenure move back --to https://etcd-0:2379 --pause`,
	}
	f := cmd.Flags()
	f.StringVar(&b.to, "to", "", "The fresh etcd's client URLs")
	f.BoolVar(&b.pause, "pause", false, "Hold all writes from now until the hand-over. Reads and renewals go on")
	f.DurationVar(&b.timeout, "timeout", 10*time.Minute, "Give up, and go on as before, if etcd is not level by then")
	f.BoolVar(&b.cancel, "cancel", false, "End a way back that is in progress")
	return withMoveClient(cmd, b.run)
}

func (b *moveBack) run(ctx context.Context, c *moveClient) error {
	if b.cancel {
		return stay(ctx, c)
	}
	urls, err := config.ParseClientURLs(b.to)
	if err != nil {
		return fmt.Errorf("--to: %w", err)
	}
	if b.timeout <= 0 {
		return errors.New("--timeout must be positive")
	}
	r := &adminpb.MoveRequest{Action: state.AskBack, Urls: urls, Pause: b.pause, TimeoutNanos: int64(b.timeout)}
	var last string
	s, err := c.request(ctx, r, func(s *adminpb.MoveStatus) {
		if s.SourceHeardUnixNanos == 0 && last == "" {
			last = nextStep(s)
			c.say("Next: %s", last)
		}
		progress := strings.Join(s.Problems, "; ")
		if s.SourceHeardUnixNanos != 0 {
			progress = fmt.Sprintf("etcd has reached revision %d", s.SourceRevision)
		}
		if progress != "" && progress != last {
			last = progress
			c.say("%s", probe.Printable(progress))
		}
	})
	if err != nil && ctx.Err() != nil {
		// Whoever interrupts this does not expect writes to stay slowed or paused.
		return errors.Join(context.Cause(ctx), stay(context.WithoutCancel(ctx), c))
	}
	if err != nil {
		return err
	}
	c.say("etcd has taken over, and nothing was lost. This cluster follows it, and passes writes to it.")
	c.say("Next: %s", nextStep(s))
	return nil
}

func stay(ctx context.Context, c *moveClient) error {
	s, err := c.ask(ctx, &adminpb.MoveRequest{Action: state.AskStay})
	if err == nil {
		c.say("No way back is in progress now. This cluster's mode is %s.", s.Mode)
	}
	return err
}
