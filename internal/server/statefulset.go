package server

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/server/pod"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// openPod does nothing without --statefulset.
func (s *Server) openPod() error {
	if s.cfg.StatefulSet == "" {
		return nil
	}
	p, err := pod.Open(s.cfg.StatefulSet, s.cfg.Name, s.log)
	if err != nil {
		return fmt.Errorf("--statefulset: %w", err)
	}
	s.pod = p
	s.atStop(p.Close)
	return nil
}

// serveInPod is serve for a member whose pod decides when it may stop.
func (s *Server) serveInPod(life context.Context) {
	serving, stop := context.WithCancel(context.Background())
	var tending sync.WaitGroup
	tending.Go(func() {
		defer stop()
		s.pod.Tend(serving, life, s.node)
	})
	s.serve(serving)
	stop()
	tending.Wait()
}

// discardIfRemoved empties the volume of a pod that was scaled away and is wanted
// again. Kubernetes then restarts the container, and it joins as a new member.
func (s *Server) discardIfRemoved(dir *datadir.Dir) error {
	if s.pod == nil || s.node == nil || !errors.Is(s.node.Err(), ErrRemoved) {
		return nil
	}
	wanted, err := s.pod.Wanted(context.Background())
	if err != nil || !wanted {
		return err
	}
	s.log.Warn("the StatefulSet wants this pod, whose member was removed; deleting its data, so that it joins afresh when it restarts")
	aside, err := dir.SetAside(time.Now())
	if err != nil {
		return err
	}
	return dir.FS().RemoveAll(aside)
}
