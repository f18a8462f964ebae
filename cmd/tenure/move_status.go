package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

type moveStatus struct {
	format   string
	skipHash bool
}

func newMoveStatusCommand() *cobra.Command {
	m := &moveStatus{}
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the lag, the hashes, who still uses the source directly, and the next step",
		Example: `  tenure move status --endpoints https://tenure-0:2379
  tenure move status --skip-hash -w json`,
	}
	cmd.Flags().StringVarP(&m.format, "write-out", "w", "simple", "Output format: simple or json")
	cmd.Flags().BoolVar(&m.skipHash, "skip-hash", false, "Show the last comparison of the hashes. A new one has the source read its whole store")
	return withMoveClient(cmd, m.run)
}

func (m *moveStatus) run(ctx context.Context, c *moveClient) error {
	if m.format != "simple" && m.format != "table" && m.format != "json" {
		return fmt.Errorf("--write-out is %q; use simple or json", m.format)
	}
	s, err := c.status(ctx)
	if err == nil && !m.skipHash && !s.Stale && comparesHashes(s) {
		_, err = c.ask(ctx, &adminpb.MoveRequest{Action: state.AskCompare})
		if err == nil {
			s, err = c.await(ctx, func(s *adminpb.MoveStatus) bool { return !s.Hashes.GetPending() || !comparesHashes(s) })
		}
	}
	if err != nil {
		return err
	}
	if m.format == "json" {
		text, err := protojson.MarshalOptions{EmitUnpopulated: true, UseProtoNames: true}.Marshal(s)
		c.say("%s", text)
		return err
	}
	for _, line := range describeMove(s) {
		c.say("%-12s %s", line[0]+":", probe.Printable(line[1]))
	}
	return nil
}

func comparesHashes(s *adminpb.MoveStatus) bool {
	return s.Diverged == "" && (s.Mode == state.Following.String() || s.Mode == state.Guarding.String())
}

func describeMove(s *adminpb.MoveStatus) (lines [][2]string) {
	add := func(title, format string, args ...any) {
		lines = append(lines, [2]string{title, fmt.Sprintf(format, args...)})
	}
	follows := s.Mode == state.Loading.String() || s.Mode == state.Following.String() || s.Mode == state.Fencing.String()
	if follows && s.Standby {
		add("Mode", "%s, as a standby", s.Mode)
	} else {
		add("Mode", "%s", s.Mode)
	}
	add("Revision", "%d", s.Revision)
	if s.Mode != state.Own.String() {
		add("Source", "%s", describeSource(s))
	}
	if follows && s.LevelUnixNanos != 0 {
		add("Lag", "%v", time.Duration(s.LagNanos).Round(100*time.Microsecond))
	}
	if comparesHashes(s) {
		add("Hashes", "%s", describeHashes(s.Hashes))
	}
	if s.Mode == state.Following.String() && !s.Standby && s.Diverged == "" {
		add("Direct use", "%s", describeStragglers(s.Stragglers))
	}
	if s.Mode == state.Guarding.String() {
		add("Leases", "%d are guarded, and %d of those are due but kept for the source's sake", s.GuardedLeases, s.HeldLeases)
	}
	if a := s.Answer; a.GetPending() {
		add("Request", "`move %s` is in progress", a.Action)
	} else if a.GetRefusal() != "" {
		add("Request", "the last `move %s` changed nothing, because %s", a.Action, a.Refusal)
	}
	if s.Stale {
		add("Problem", "this member has no quorum, so all this may be out of date")
	}
	if s.Diverged != "" {
		add("Problem", "the source was restored or replaced, so this cluster has stopped following it: %s", s.Diverged)
	}
	for _, problem := range s.Problems {
		add("Problem", "%s", problem)
	}
	add("Next", "%s", nextStep(s))
	return lines
}

func describeSource(s *adminpb.MoveStatus) string {
	urls := strings.Join(s.SourceUrls, ",")
	if s.SourceHeardUnixNanos == 0 {
		return urls
	}
	return fmt.Sprintf("%s at %s, at revision %d as of %s", s.SourceVersion, urls, s.SourceRevision, describeTime(s.SourceHeardUnixNanos))
}

func describeTime(unixNanos int64) string {
	return time.Unix(0, unixNanos).UTC().Format("2006-01-02T15:04:05.000Z")
}

func describeHashes(h *adminpb.MoveHashes) string {
	switch {
	case h.GetProblem() != "":
		return "could not be compared: " + h.Problem
	case h.GetRevision() == 0:
		return "not compared yet"
	case h.Agree:
		return fmt.Sprintf("agree at revision %d", h.Revision)
	}
	return fmt.Sprintf("DIFFER at revision %d", h.Revision)
}

func describeStragglers(s *adminpb.MoveStragglers) string {
	var found []string
	if s.GetWrites() > 0 {
		found = append(found, fmt.Sprintf("%d recent writes went straight to the source, the last to %q", s.Writes, s.Key))
	}
	if s.GetLeases() > 0 {
		found = append(found, fmt.Sprintf("%d leases are renewed straight on the source, such as %x", s.Leases, s.Lease))
	}
	switch {
	case len(found) > 0:
		return strings.Join(found, "; ")
	case !s.GetKnown():
		return "not known yet"
	}
	return "no write or renewal was seen to bypass this cluster"
}

func nextStep(s *adminpb.MoveStatus) string {
	switch s.Mode {
	case state.Own.String():
		return "nothing: this cluster follows no other"
	case state.Fencing.String():
		return "wait: the leader will switch, or give up and lift the fence"
	case state.Guarding.String():
		if s.SourceVersion == "Tenure" {
			return "point any clients of the old source here; it is being told to follow this cluster"
		}
		return "stop every member of the old source for good, and then run `tenure move finish`"
	case state.Leaving.String(), state.Paused.String():
		if s.SourceHeardUnixNanos == 0 {
			return "run `tenure snapshot save`, restore the file with `etcdutl snapshot restore`, and start that etcd with no clients"
		}
		return "wait: etcd is catching up"
	case state.Frozen.String():
		return "wait for the hand-over; if the standby that froze this cluster is gone for good, run `tenure move cutover --force` here; " +
			"if its mode is own, wipe this cluster and start it with --follow"
	}
	return nextStepOfFollower(s)
}

func nextStepOfFollower(s *adminpb.MoveStatus) string {
	hashes := s.Hashes
	switch {
	case s.Diverged != "":
		return "to follow the source as it is now, start this cluster again with empty data directories; to keep this copy instead, stop the source and run `tenure move cutover --force`"
	case len(s.Problems) > 0:
		return "put the problems right; if the source is gone for good, run `tenure move cutover --force`"
	case s.Mode == state.Loading.String():
		return "wait for the copy to catch up"
	case hashes.GetRevision() != 0 && hashes.GetProblem() == "" && !hashes.GetAgree():
		return "check that the source's members agree with each other, and start this cluster again with empty data directories"
	case s.Standby:
		return "nothing; to promote this cluster, run `tenure move cutover`"
	case s.HandedOver:
		return "point the clients at the source, and then stop this cluster"
	case s.Stragglers.GetWrites()+s.Stragglers.GetLeases() > 0:
		return "point the remaining clients at this cluster"
	}
	return "once every client points at this cluster, readers and watchers too, run `tenure move cutover`"
}
