package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/tenure-db/tenure/internal/tools/probe"
	"github.com/tenure-db/tenure/internal/tools/top"
)

// The live view takes the terminal's second screen, hides the cursor, and has
// the terminal cut long lines, since only it knows how wide a character is.
const (
	enterLiveView = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveLiveView = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	clearScreen   = "\x1b[H\x1b[J"
)

type topCommand struct {
	flags            *diagnosisFlags
	once             bool
	window, interval time.Duration
	sort             string
	limit            int

	order     top.Order
	collector *top.Collector
}

func newTopCommand() *cobra.Command {
	t := &topCommand{}
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Show which clients, prefixes and methods load a cluster",
		Long: `Show which clients, key prefixes and methods load a cluster, and its slowest calls.

It finds every member from any one, and prints no values. With auth enabled it
needs the root role. Without --once it goes on until Ctrl-C.

Exit status with --once: 0 if every member was counted, and otherwise 2.`,
		Example: `  tenure top
  tenure top --once --window 10m --sort bytes
  tenure top --once -w json | jq '.clients[0]'`,
		Args: cobra.ArbitraryArgs,
		RunE: t.run,
	}
	t.flags = addDiagnosisFlags(cmd, defaultEndpoint)
	f := cmd.Flags()
	f.Lookup("metrics-urls").Hidden = true // The accounts do not come from the metrics.
	f.BoolVar(&t.once, "once", false, "Print one report and exit")
	f.DurationVar(&t.window, "window", 0, "How far to look back, up to 10m (default 10s, or 1m with --once)")
	f.DurationVar(&t.interval, "interval", 2*time.Second, "Time between reports")
	f.StringVar(&t.sort, "sort", "load", "Order of the rows: "+top.OrderNames)
	f.IntVar(&t.limit, "limit", 10, "Most rows in each list")
	return cmd
}

func (t *topCommand) run(cmd *cobra.Command, args []string) error {
	if err := t.complete(args); err != nil {
		return couldNotMeasure(err)
	}
	targets, access, err := t.flags.cluster()
	if err != nil {
		return couldNotMeasure(err)
	}
	t.collector = top.NewCollector(targets, access)
	defer t.collector.Close()

	report, err := t.collect(cmd.Context())
	if err != nil {
		return couldNotMeasure(err)
	}
	if t.once {
		return t.flags.conclude(cmd.OutOrStdout(), report, report.Verdict())
	}
	return t.follow(cmd.Context(), cmd.OutOrStdout(), report)
}

func (t *topCommand) complete(args []string) (err error) {
	switch {
	case len(args) > 0:
		return fmt.Errorf("unexpected argument %q: name members with --endpoints", args[0])
	case t.window < 0 || t.window > top.LongestWindow:
		return errors.New("--window must be between 0 and 10m, which is as long as members keep their accounts")
	case t.interval < 100*time.Millisecond:
		return errors.New("--interval must be at least 100ms")
	case t.limit < 1:
		return errors.New("--limit must be at least 1")
	case t.window == 0 && t.once:
		t.window = time.Minute
	case t.window == 0:
		t.window = 10 * time.Second
	}
	t.order, err = top.ParseOrder(t.sort)
	if err != nil {
		return err
	}
	return t.flags.resolve()
}

func (t *topCommand) collect(ctx context.Context) (*top.Report, error) {
	report, err := t.collector.Collect(ctx, t.window)
	if err != nil {
		return nil, err
	}
	report.Sort(t.order)
	return report.First(t.limit), nil
}

// follow shows one report after another. It outlasts an outage of the cluster.
func (t *topCommand) follow(ctx context.Context, out io.Writer, report *top.Report) error {
	show := t.print
	if t.flags.format != "json" && term.IsTerminal(int(os.Stdout.Fd())) {
		fmt.Fprint(out, enterLiveView)
		defer fmt.Fprint(out, leaveLiveView)
		show = draw
	}
	var problem error
	for ctx.Err() == nil {
		if err := show(out, report, problem); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
		case <-time.After(t.interval):
			report, problem = t.collect(ctx)
		}
	}
	return nil
}

// print adds a report to a file or a pipe.
func (t *topCommand) print(out io.Writer, report *top.Report, problem error) error {
	if problem != nil {
		fmt.Fprintln(os.Stderr, "tenure:", outageText(problem))
		return nil
	}
	if t.flags.format != "json" {
		defer fmt.Fprintln(out)
	}
	return t.flags.conclude(out, report, probe.OK)
}

// draw replaces what the terminal shows.
func draw(out io.Writer, report *top.Report, problem error) error {
	_, height, err := term.GetSize(int(os.Stdout.Fd()))
	if err != nil || height == 0 {
		height = 24 // A serial line does not know its size.
	}
	if problem != nil {
		_, err = fmt.Fprint(out, clearScreen, outageText(problem))
	} else {
		_, err = fmt.Fprint(out, clearScreen, report.Screen(height))
	}
	return err
}

func outageText(problem error) string {
	text := time.Now().Format(time.TimeOnly) + ", no member gives its accounts:"
	for line := range strings.SplitSeq(problem.Error(), "\n") {
		text += "\n  " + probe.Printable(line)
	}
	return text
}
