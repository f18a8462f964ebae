package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/archive"
)

// goalFlags name a point in the past.
type goalFlags struct {
	goal archive.Goal
	time string
}

func addGoalFlags(cmd *cobra.Command) *goalFlags {
	g := new(goalFlags)
	f := cmd.Flags()
	f.StringVar(&g.time, "time", "", "The moment to go back to: RFC 3339, such as 2026-01-02T15:04:05Z, or how long ago, such as 10m")
	f.Int64Var(&g.goal.Revision, "revision", 0, "The revision to go back to")
	f.IntVar(&g.goal.Timeline, "timeline", 0, "Which history --revision is in, if the source was restored and has had it twice")
	return g
}

// resolve refuses a flag that is given and empty, which a script's unset variable must not turn into the newest point.
func (g *goalFlags) resolve(cmd *cobra.Command) (archive.Goal, error) {
	goal := g.goal
	changed := cmd.Flags().Changed
	switch {
	case changed("time") && changed("revision"):
		return goal, errors.New("give --time or --revision, not both")
	case changed("revision") && goal.Revision < 1, changed("timeline") && goal.Timeline < 1:
		return goal, errors.New("--revision and --timeline must be at least 1")
	case !changed("time"):
		return goal, nil
	}
	text := strings.TrimSpace(g.time)
	if ago, err := parseDays(text); err == nil {
		goal.Time = time.Now().Add(-ago.Abs())
		return goal, nil
	}
	// RFC 3339 allows a space for the T, which is how `date --rfc-3339` writes it.
	moment, err := time.Parse(time.RFC3339, strings.ToUpper(strings.Replace(text, " ", "T", 1)))
	if err != nil || moment.IsZero() {
		return goal, fmt.Errorf("--time %q is neither RFC 3339 with a zone, such as 2026-01-02T15:04:05Z, nor how long ago, such as 10m", g.time)
	}
	goal.Time = moment
	return goal, nil
}

// parseDays is time.ParseDuration, which also takes a whole number of days, such as 7d.
func parseDays(text string) (time.Duration, error) {
	number, inDays := strings.CutSuffix(text, "d")
	if days, err := strconv.ParseInt(number, 10, 16); inDays && err == nil {
		return time.Duration(days) * 24 * time.Hour, nil
	}
	return time.ParseDuration(text)
}
