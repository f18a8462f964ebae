// Package pod makes a member a good pod of a StatefulSet. It owns the two
// decisions that a member cannot make from its own data: whether there is a
// cluster yet, and how many members there should be.
//
// The pods share a ConfigMap, here called the record. Pod 0 founds a cluster only
// while the record names none, and only once every other pod has written there
// that its volume is empty. Silence therefore never leads to a second cluster.
//
// The leader removes the members that the StatefulSet no longer has pods for, and
// such a pod goes on voting until that is done. No other stop removes a member.
//
// A member that has data starts and serves without the Kubernetes API.
package pod

import (
	"context"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"golang.org/x/time/rate"
)

// warningInterval spaces the log lines about a wait or a failure that lasts.
const warningInterval = 10 * time.Second

// Pod is one member's place in its StatefulSet.
type Pod struct {
	statefulSet string
	ordinal     int
	kube        *kube
	log         *slog.Logger
	warnings    rate.Sometimes
}

// Open returns the pod of the given name, as this process's service account sees it.
func Open(statefulSet, name string, log *slog.Logger) (*Pod, error) {
	p := &Pod{statefulSet: statefulSet, log: log, warnings: rate.Sometimes{Interval: warningInterval}}
	ordinal, ok := p.ordinalOf(name)
	if !ok {
		return nil, fmt.Errorf("--name must be the pod's name, such as %s, and not %q", p.podName(0), name)
	}
	p.ordinal = ordinal
	var err error
	p.kube, err = inCluster()
	return p, err
}

// Close drops the connection to Kubernetes.
func (p *Pod) Close() { p.kube.client.CloseIdleConnections() }

func (p *Pod) podName(ordinal int) string { return p.statefulSet + "-" + strconv.Itoa(ordinal) }

// ordinalOf reports false for a name that is not one of this StatefulSet's pods.
func (p *Pod) ordinalOf(name string) (int, bool) {
	ordinal, err := strconv.Atoi(strings.TrimPrefix(name, p.statefulSet+"-"))
	return ordinal, err == nil && ordinal >= 0 && name == p.podName(ordinal)
}

// Wanted reports whether the StatefulSet has a place for this pod.
func (p *Pod) Wanted(ctx context.Context) (bool, error) {
	replicas, _, err := p.kube.scale(ctx, p.statefulSet)
	return p.ordinal < replicas, err
}
