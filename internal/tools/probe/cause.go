package probe

import (
	"context"
	"errors"
	"regexp"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
)

// dialFailure matches what gRPC wraps around the reason for a failed dial.
var dialFailure = regexp.MustCompile(`^connection error: desc = "transport: Error while dialing: ([^"]*)"$`)

// Cause says why a call failed, for an operator to read.
func Cause(err error) string {
	message := status.Convert(err).Message()
	if message == rpctypes.ErrUserEmpty.Error() {
		return message + " (auth is enabled: give --user, or a client certificate)"
	}
	return dialFailure.ReplaceAllString(message, "$1")
}

// OneLine returns a printable line for an error, which may join several.
func OneLine(err error) string {
	return Printable(strings.ReplaceAll(err.Error(), "\n", "; "))
}

// explainLogin makes a failed login name its cause. The client would retry until
// its deadline, and then say the same of a member that is down and of one that
// has no leader. It does not retry an error that has no gRPC code.
func explainLogin(ctx context.Context, method string, request, response any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if method != pb.Auth_Authenticate_FullMethodName {
		return invoke(ctx, method, request, response, conn, options...)
	}
	err := invoke(ctx, method, request, response, conn, append(options, grpc.WaitForReady(false))...)
	connected := conn.GetState() == connectivity.Ready
	switch code := status.Code(err); {
	case code == codes.Unavailable && !connected:
		return errors.New(Cause(err))
	case code == codes.DeadlineExceeded && connected:
		return errors.New("it is running, but the login timed out: a password can be checked only while the cluster has a leader")
	default:
		return err
	}
}
