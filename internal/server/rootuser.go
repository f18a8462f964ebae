package server

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/wire"
)

const rootName = "root"

// readRootPassword hashes the password of --auth-root-password-file, if that is set.
func (s *Server) readRootPassword(ctx context.Context) error {
	if s.cfg.RootPasswordFile == "" {
		return nil
	}
	password, err := config.ReadPassword(s.cfg.RootPasswordFile)
	if err == nil {
		s.rootHash, err = auth.NewPasswords(s.cfg.BcryptCost, nil).Hash(ctx, password)
	}
	if err != nil {
		return fmt.Errorf("--auth-root-password-file: %w", err)
	}
	return nil
}

// requireAuth turns auth on, if --auth-root-password-file asks for that. It runs before
// the API opens, so no client of this member ever finds the cluster unprotected. It
// reports false if the member has to stop first.
func (s *Server) requireAuth(life context.Context) bool {
	for s.rootHash != "" && !s.node.View().Auth.Enabled() {
		err := s.enableAuth(life)
		if err == nil {
			s.log.Info("turned auth on, as --auth-root-password-file asks")
			break
		}
		s.log.Warn("cannot turn auth on yet", "error", err)
		select {
		case <-time.After(s.cfg.ElectionTimeout):
		case <-s.node.Done():
			return false
		case <-life.Done():
			return false
		}
	}
	return true
}

// enableAuth may be repeated after a crash at any step. It asks as an anonymous
// client would, so it changes nothing once another member has turned auth on.
func (s *Server) enableAuth(ctx context.Context) error {
	for _, step := range []proto.Message{
		&pb.AuthUserAddRequest{Name: rootName, HashedPassword: s.rootHash},
		&pb.AuthUserChangePasswordRequest{Name: rootName, HashedPassword: s.rootHash},
		&pb.AuthRoleAddRequest{Name: rootName},
		&pb.AuthUserGrantRoleRequest{User: rootName, Role: rootName},
		&pb.AuthEnableRequest{},
	} {
		command, err := auth.Command(wire.Caller{}, step)
		if err != nil {
			return err
		}
		_, err = s.node.Do(ctx, command)
		if err != nil && !errors.Is(err, rpctypes.ErrGRPCUserAlreadyExist) && !errors.Is(err, rpctypes.ErrGRPCRoleAlreadyExist) {
			return err
		}
	}
	return nil
}
