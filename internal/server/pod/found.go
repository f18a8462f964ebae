package pod

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/tenure-db/tenure/internal/wake"
)

// The record's keys.
const (
	clusterKey = "cluster-id"
	// emptyPrefix and a pod's name say that its volume was empty at a time when the
	// record named no cluster. That stays true, since no pod joins until it does.
	emptyPrefix = "empty."
)

const foundingPoll = 500 * time.Millisecond

func (p *Pod) recordName() string { return p.statefulSet + "-cluster" }

// AwaitTurn is for a pod whose volume is empty. It waits until the pod may found
// the cluster, or until there is a cluster for it to join.
func (p *Pod) AwaitTurn(ctx context.Context) (founds bool, err error) {
	for ctx.Err() == nil {
		founds, reason := p.takeTurn(ctx)
		if reason == nil {
			return founds, nil
		}
		p.warnings.Do(func() { p.log.Info("the volume is empty; waiting to found or join a cluster", "cause", reason.Error()) })
		_ = wake.Sleep(ctx, foundingPoll)
	}
	return false, ctx.Err()
}

// takeTurn returns an error for as long as the pod has to wait.
func (p *Pod) takeTurn(ctx context.Context) (founds bool, err error) {
	replicas, selector, err := p.kube.scale(ctx, p.statefulSet)
	if err != nil {
		return false, err
	}
	if p.ordinal >= replicas {
		return false, errors.New("the StatefulSet has been scaled down below this pod")
	}
	record, err := p.kube.configMap(ctx, p.recordName())
	if err != nil {
		return false, err
	}
	switch id := record[clusterKey]; {
	case id != "" && replicas == 1:
		return false, fmt.Errorf("the only pod has lost the data of cluster %s: scale up if other pods' volumes have it, "+
			"restore a backup, or remove the key %s from ConfigMap %s to start empty", id, clusterKey, p.recordName())
	case id != "":
		p.log.Info("the volume is empty, and there is a cluster to join", "cluster", id)
		return false, nil
	case p.ordinal > 0:
		return false, p.declareEmpty(ctx, record)
	}
	if err := p.checkOthersEmpty(ctx, record, replicas, selector); err != nil {
		return false, err
	}
	p.log.Info("every pod's volume is empty, so this one founds the cluster")
	return true, nil
}

// declareEmpty always returns a reason to wait.
func (p *Pod) declareEmpty(ctx context.Context, record map[string]string) error {
	key := emptyPrefix + p.podName(p.ordinal)
	if record[key] == "" {
		if err := p.kube.patchConfigMap(ctx, p.recordName(), map[string]*string{key: new("true")}); err != nil {
			return err
		}
	}
	return fmt.Errorf("pod %s has not yet founded one, and no pod with data has started", p.podName(0))
}

func (p *Pod) checkOthersEmpty(ctx context.Context, record map[string]string, replicas int, selector string) error {
	for ordinal := 1; ordinal < replicas; ordinal++ {
		if name := p.podName(ordinal); record[emptyPrefix+name] == "" {
			return fmt.Errorf("pod %s has not yet said whether its volume holds one", name)
		}
	}
	// An earlier and larger installation may have left volumes that no pod reads.
	claims, err := p.kube.claims(ctx, selector)
	if err != nil {
		return err
	}
	for _, claim := range claims {
		_, owner, _ := strings.Cut(claim, "-")
		if ordinal, ours := p.ordinalOf(owner); ours && ordinal >= replicas {
			return fmt.Errorf("volume claim %s may hold one: scale up to include it, or delete it", claim)
		}
	}
	return nil
}

// AwaitRecord tries until the record names the cluster. A founder must not serve
// before that, or it could lose its volume and found another.
func (p *Pod) AwaitRecord(ctx context.Context, clusterID uint64) error {
	for ctx.Err() == nil {
		err := p.record(ctx, clusterID)
		if err == nil {
			return nil
		}
		p.warnings.Do(func() { p.log.Warn("cannot record the cluster in Kubernetes", "error", err) })
		_ = wake.Sleep(ctx, foundingPoll)
	}
	return ctx.Err()
}

// record makes the record name the cluster, and call no volume empty.
func (p *Pod) record(ctx context.Context, clusterID uint64) error {
	record, err := p.kube.configMap(ctx, p.recordName())
	if err != nil {
		return err
	}
	changes := map[string]*string{}
	if id := fmt.Sprintf("%x", clusterID); record[clusterKey] != id {
		changes[clusterKey] = &id
	}
	for key := range record {
		if strings.HasPrefix(key, emptyPrefix) {
			changes[key] = nil
		}
	}
	if len(changes) == 0 {
		return nil
	}
	return p.kube.patchConfigMap(ctx, p.recordName(), changes)
}
