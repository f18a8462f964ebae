package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/spf13/cobra"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

const (
	movePollInterval = 50 * time.Millisecond
	// movePatience is how long a command goes on asking a cluster that does not answer.
	movePatience = 30 * time.Second
)

func newMoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "move",
		Short: "Take over from the cluster that this one follows, or hand over to an etcd",
		Long: `Take over from the cluster that this one follows, or hand over to an etcd.

Start empty members with --follow, point the clients at them, and run cutover.
Every command here takes Tenure's endpoints, and needs the root role.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newMoveStatusCommand(), newMoveCutoverCommand(), newMoveFinishCommand(), newMoveBackCommand())
	return cmd
}

// moveClient is a connection to the Move service, and where to print.
type moveClient struct {
	adminpb.MoveClient
	callTimeout time.Duration
	out         io.Writer
}

// withMoveClient completes a command that does its work through a moveClient.
func withMoveClient(cmd *cobra.Command, run func(context.Context, *moveClient) error) *cobra.Command {
	defaults := clientv3.ConfigSpec{Endpoints: []string{defaultEndpoint}, DialTimeout: 5 * time.Second, RequestTimeout: 10 * time.Second}
	connection := addConnectionFlags(cmd, defaults, "How long to wait for each answer")
	cmd.Args = cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := connection.readVariables(); err != nil {
			return err
		}
		config, err := connection.clientConfig()
		if err != nil {
			return err
		}
		client, err := clientv3.New(*config)
		if err != nil {
			return fmt.Errorf("connect to %s: %w%s", strings.Join(config.Endpoints, ","), err, whyNotReady(cmd.Context(), config))
		}
		defer func() { _ = client.Close() }() // The cluster has the request by then.
		c := &moveClient{adminpb.NewMoveClient(client.ActiveConnection()), connection.spec.RequestTimeout, cmd.OutOrStdout()}
		if _, err := c.status(cmd.Context()); err != nil {
			return fmt.Errorf("%w%s", err, whyNotReady(cmd.Context(), config))
		}
		return run(cmd.Context(), c)
	}
	return cmd
}

// whyNotReady asks the readiness probe, which is all that answers during the first load.
func whyNotReady(ctx context.Context, config *clientv3.Config) string {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	endpoint := config.Endpoints[0]
	switch {
	case strings.Contains(endpoint, "://"):
	case config.TLS != nil:
		endpoint = "https://" + endpoint
	default:
		endpoint = "http://" + endpoint
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, endpoint+"/readyz/linearizable_read", nil)
	if err != nil {
		return ""
	}
	response, err := (&http.Transport{TLSClientConfig: config.TLS, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return ""
	}
	defer func() { _ = response.Body.Close() }()
	body, _ := io.ReadAll(io.LimitReader(response.Body, 4096))
	if _, why, failed := strings.Cut(string(body), " failed: "); failed {
		return "\n" + probe.Printable(strings.TrimSpace(why))
	}
	return ""
}

func explainMoveError(err error) error {
	switch s := status.Convert(err); {
	case err == nil:
		return nil
	case s.Code() == codes.Unimplemented:
		return errors.New("--endpoints leads to etcd or to an older release; give the endpoints of the Tenure cluster that follows")
	default:
		return errors.New(probe.Printable(strings.TrimPrefix(s.Message(), "tenure: ")))
	}
}

func (c *moveClient) status(ctx context.Context) (*adminpb.MoveStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, c.callTimeout)
	defer cancel()
	s, err := c.Status(ctx, &adminpb.MoveStatusRequest{})
	return s, explainMoveError(err)
}

func (c *moveClient) ask(ctx context.Context, r *adminpb.MoveRequest) (*adminpb.MoveStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, c.callTimeout)
	defer cancel()
	s, err := c.Ask(ctx, r)
	if code := status.Code(err); code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.Canceled {
		return nil, errUnknownOutcome(explainMoveError(err))
	}
	return s, explainMoveError(err)
}

func errUnknownOutcome(cause error) error {
	return fmt.Errorf("%w; the cluster may go on with the request, and `tenure move status` will tell", cause)
}

// await asks until the status is good enough. It rides out elections and dead members.
func (c *moveClient) await(ctx context.Context, good func(*adminpb.MoveStatus) bool) (*adminpb.MoveStatus, error) {
	for heard := time.Now(); ; {
		s, err := c.status(ctx)
		if err == nil && s.Stale {
			err = errors.New("the cluster has no quorum")
		}
		switch {
		case err == nil && good(s):
			return s, nil
		case err == nil:
			heard = time.Now()
		case time.Since(heard) > movePatience:
			return nil, err
		}
		select {
		case <-time.After(movePollInterval):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// request has the leader carry out a request, and returns the status afterwards.
// Meanwhile it shows each status to watch.
func (c *moveClient) request(ctx context.Context, r *adminpb.MoveRequest, watch func(*adminpb.MoveStatus)) (*adminpb.MoveStatus, error) {
	asked, err := c.ask(ctx, r)
	if err != nil {
		return nil, err
	}
	s, err := c.await(ctx, func(s *adminpb.MoveStatus) bool {
		answered := !s.Answer.GetPending() || s.Answer.GetNumber() != asked.Answer.GetNumber()
		if !answered {
			watch(s)
		}
		return answered
	})
	switch {
	case err != nil:
		return nil, errUnknownOutcome(err)
	case s.Answer.GetNumber() != asked.Answer.GetNumber():
		return nil, errUnknownOutcome(errors.New("somebody else has made a request since"))
	case s.Answer.GetRefusal() != "":
		return nil, fmt.Errorf("`move %s` changed nothing, because %s", r.Action, probe.Printable(s.Answer.GetRefusal()))
	}
	return s, nil
}

func (c *moveClient) say(format string, args ...any) {
	_, _ = fmt.Fprintf(c.out, format+"\n", args...) // The exit status is what counts.
}
