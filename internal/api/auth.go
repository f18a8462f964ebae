package api

import (
	"context"
	"errors"
	"log/slog"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state/auth"
)

// authService serves etcd's Auth service. Changes go through the log, and
// everything else, logging in included, is a linearizable read.
type authService struct {
	*API
	pb.UnsafeAuthServer
}

func (s authService) Authenticate(ctx context.Context, r *pb.AuthenticateRequest) (*pb.AuthenticateResponse, error) {
	checked, header, err := s.read(ctx, nil)
	if err != nil {
		return nil, err
	}
	if err := s.access.passwords.Check(ctx, checked, r.Name, r.Password); err != nil {
		// Each of these has cost a hash, which bounds how fast they can fill the log.
		if errors.Is(err, rpctypes.ErrGRPCAuthFailed) {
			s.audit(ctx, slog.LevelWarn, "login failed", r)
		}
		return nil, err
	}
	setup, needed, err := s.access.tokens.Setup(checked)
	if err != nil {
		return nil, err
	}
	if needed {
		if _, err := s.node.Do(ctx, setup); err != nil {
			return nil, err
		}
		// The token must come from the state that the password was checked against.
		return s.Authenticate(ctx, r)
	}
	token, err := s.access.tokens.Issue(checked, r.Name)
	if err != nil {
		return nil, err
	}
	return &pb.AuthenticateResponse{Header: header, Token: token}, nil
}

// read returns the current auth state, once the call's rule has passed on that
// too: the member's own view may have lacked a revocation.
func (s authService) read(ctx context.Context, request any) (*auth.State, *pb.ResponseHeader, error) {
	v, err := s.node.Read(ctx)
	if err != nil {
		return nil, nil, err
	}
	method, _ := grpc.Method(ctx)
	if check := rules[method].check; check != nil {
		if err := check(v.Auth, backend.Caller(ctx), request); err != nil {
			return nil, nil, err
		}
	}
	return v.Auth, s.Header(v.KV.Revision()), nil
}

func (s authService) AuthStatus(ctx context.Context, r *pb.AuthStatusRequest) (*pb.AuthStatusResponse, error) {
	current, header, err := s.read(ctx, r)
	if err != nil {
		return nil, err
	}
	return &pb.AuthStatusResponse{Header: header, Enabled: current.Enabled(), AuthRevision: current.Revision()}, nil
}

func (s authService) UserGet(ctx context.Context, r *pb.AuthUserGetRequest) (*pb.AuthUserGetResponse, error) {
	current, header, err := s.read(ctx, r)
	if err != nil {
		return nil, err
	}
	response, err := current.User(r.Name)
	if err != nil {
		return nil, err
	}
	response.Header = header
	return response, nil
}

func (s authService) RoleGet(ctx context.Context, r *pb.AuthRoleGetRequest) (*pb.AuthRoleGetResponse, error) {
	current, header, err := s.read(ctx, r)
	if err != nil {
		return nil, err
	}
	response, err := current.Role(r.Role)
	if err != nil {
		return nil, err
	}
	response.Header = header
	return response, nil
}

func (s authService) UserList(ctx context.Context, r *pb.AuthUserListRequest) (*pb.AuthUserListResponse, error) {
	current, header, err := s.read(ctx, r)
	if err != nil {
		return nil, err
	}
	return &pb.AuthUserListResponse{Header: header, Users: current.Users()}, nil
}

func (s authService) RoleList(ctx context.Context, r *pb.AuthRoleListRequest) (*pb.AuthRoleListResponse, error) {
	current, header, err := s.read(ctx, r)
	if err != nil {
		return nil, err
	}
	return &pb.AuthRoleListResponse{Header: header, Roles: current.Roles()}, nil
}

// change replicates a request, and returns the header that is all there is to
// its response.
func (s authService) change(ctx context.Context, request proto.Message) (*pb.ResponseHeader, error) {
	cmd, err := auth.Command(backend.Caller(ctx), request)
	if err != nil {
		return nil, err
	}
	result, err := s.Do(ctx, cmd)
	if err != nil {
		return nil, err
	}
	s.audit(ctx, slog.LevelInfo, "auth changed", request)
	return s.Header(result.Revision), nil
}

// audit logs who asked for what. It takes from the request only the fields that
// name a user or a role, so that no password can reach the log.
func (s authService) audit(ctx context.Context, level slog.Level, event string, request proto.Message) {
	method, _ := grpc.Method(ctx)
	attrs := []slog.Attr{slog.String("method", method)}
	if user := backend.Caller(ctx).User; user != "" {
		attrs = append(attrs, slog.String("caller", user))
	}
	attrs = append(attrs, slog.String("remote", share.ClientOf(ctx).Conn.RemoteAddr().String()))
	m := request.ProtoReflect()
	for _, name := range []protoreflect.Name{"name", "user", "role"} {
		if field := m.Descriptor().Fields().ByName(name); field != nil {
			value := m.Get(field).String()
			attrs = append(attrs, slog.String(string(name), value[:min(len(value), loggedKeyBytes)]))
		}
	}
	// Here "caller" is the user. A record with a source line would have that key twice.
	record := slog.NewRecord(time.Now(), level, event, 0)
	record.AddAttrs(attrs...)
	if s.log.Enabled(ctx, level) {
		_ = s.log.Handler().Handle(ctx, record) // A Logger drops this error too.
	}
}

func (s authService) UserAdd(ctx context.Context, r *pb.AuthUserAddRequest) (*pb.AuthUserAddResponse, error) {
	hashed := &pb.AuthUserAddRequest{Name: r.Name, Options: r.Options}
	if !r.Options.GetNoPassword() {
		var err error
		hashed.HashedPassword, err = s.access.passwords.Hash(ctx, r.Password)
		if err != nil {
			return nil, err
		}
	}
	header, err := s.change(ctx, hashed)
	return &pb.AuthUserAddResponse{Header: header}, err
}

func (s authService) UserChangePassword(ctx context.Context, r *pb.AuthUserChangePasswordRequest) (*pb.AuthUserChangePasswordResponse, error) {
	hashed := &pb.AuthUserChangePasswordRequest{Name: r.Name, HashedPassword: r.HashedPassword}
	if r.Password != "" {
		var err error
		hashed.HashedPassword, err = s.access.passwords.Hash(ctx, r.Password)
		if err != nil {
			return nil, err
		}
	}
	header, err := s.change(ctx, hashed)
	return &pb.AuthUserChangePasswordResponse{Header: header}, err
}

func (s authService) AuthEnable(ctx context.Context, r *pb.AuthEnableRequest) (*pb.AuthEnableResponse, error) {
	header, err := s.change(ctx, r)
	return &pb.AuthEnableResponse{Header: header}, err
}

func (s authService) AuthDisable(ctx context.Context, r *pb.AuthDisableRequest) (*pb.AuthDisableResponse, error) {
	header, err := s.change(ctx, r)
	return &pb.AuthDisableResponse{Header: header}, err
}

func (s authService) UserDelete(ctx context.Context, r *pb.AuthUserDeleteRequest) (*pb.AuthUserDeleteResponse, error) {
	header, err := s.change(ctx, r)
	return &pb.AuthUserDeleteResponse{Header: header}, err
}

func (s authService) UserGrantRole(ctx context.Context, r *pb.AuthUserGrantRoleRequest) (*pb.AuthUserGrantRoleResponse, error) {
	header, err := s.change(ctx, r)
	return &pb.AuthUserGrantRoleResponse{Header: header}, err
}

func (s authService) UserRevokeRole(ctx context.Context, r *pb.AuthUserRevokeRoleRequest) (*pb.AuthUserRevokeRoleResponse, error) {
	header, err := s.change(ctx, r)
	return &pb.AuthUserRevokeRoleResponse{Header: header}, err
}

func (s authService) RoleAdd(ctx context.Context, r *pb.AuthRoleAddRequest) (*pb.AuthRoleAddResponse, error) {
	header, err := s.change(ctx, r)
	return &pb.AuthRoleAddResponse{Header: header}, err
}

func (s authService) RoleDelete(ctx context.Context, r *pb.AuthRoleDeleteRequest) (*pb.AuthRoleDeleteResponse, error) {
	header, err := s.change(ctx, r)
	return &pb.AuthRoleDeleteResponse{Header: header}, err
}

func (s authService) RoleGrantPermission(ctx context.Context, r *pb.AuthRoleGrantPermissionRequest) (*pb.AuthRoleGrantPermissionResponse, error) {
	header, err := s.change(ctx, r)
	return &pb.AuthRoleGrantPermissionResponse{Header: header}, err
}

func (s authService) RoleRevokePermission(ctx context.Context, r *pb.AuthRoleRevokePermissionRequest) (*pb.AuthRoleRevokePermissionResponse, error) {
	header, err := s.change(ctx, r)
	return &pb.AuthRoleRevokePermissionResponse{Header: header}, err
}
