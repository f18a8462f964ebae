package sim

import (
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/state/watch"
	"github.com/tenure-db/tenure/internal/storage/journal"
	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// host is a member's machine: what outlasts its process.
type host struct {
	id                 uint64
	state              *store.Memory
	disk               vfs.FS   // Under the raft log, which syncs all that it writes.
	process            *process // Nil while down.
	room               replica.Room
	retired            bool
	logStalled         time.Duration // The disks do nothing until these times.
	stateStalled       time.Duration
	slowLog, slowState slowDisk
	// longStep, unless zero, is an entry that will take seconds to apply.
	longStep uint64
	// bytesPerSecond, unless zero, limits each direction of the host's links.
	bytesPerSecond int
}

func describe(id uint64) member.Member {
	return member.Member{ID: id, Name: fmt.Sprint("m", id), PeerURLs: []string{fmt.Sprintf("http://m%d:2380", id)}}
}

func (w *world) newHost() *host {
	h := &host{id: uint64(len(w.hosts) + 1), state: store.NewMemory(), disk: vfs.NewMem()}
	w.hosts = append(w.hosts, h)
	return h
}

func (w *world) found() {
	cluster := &member.Cluster{ID: 1, Format: wire.Format1}
	for range w.members {
		cluster.Members = append(cluster.Members, describe(w.newHost().id))
	}
	w.oracle = w.newOracle(cluster)
	for _, h := range w.hosts {
		w.check(state.Bootstrap(h.state, cluster))
		w.start(h)
	}
	w.after(auditInterval, w.tendFormat)
}

// running returns the processes that are up, paused or not.
func (w *world) running() (processes []*process) {
	for _, h := range w.hosts {
		if h.process != nil {
			processes = append(processes, h.process)
		}
	}
	return processes
}

// leader returns the process that leads in the highest term, or nil.
func (w *world) leader() (leader *process) {
	var term uint64
	for _, h := range w.hosts {
		if p := h.process; p != nil && p.replica.Status().Term >= term {
			s := p.replica.Status()
			if s.Term > term {
				leader = nil
				term = s.Term
			}
			if s.Leader == h.id {
				leader = p
			}
		}
	}
	return leader
}

func (w *world) start(h *host) {
	if h.process != nil || h.retired {
		return
	}
	w.log("start %d", h.id)
	log, err := raftlog.Open(journal.Options{FS: h.disk, Dir: "/", SegmentBytes: 4 << 10}, w.cacheBytes)
	if !w.check(err) {
		return
	}
	w.oracle.follow(log, log.HardState().Commit)
	origin := uint64(w.unique())
	p := &process{world: w, host: h, log: log, epoch: w.now - w.upTo(time.Hour), links: map[uint64]*link{}}
	p.applier, err = replica.Recover(log, h.state, state.Options{CacheBytes: w.cacheBytes}, origin)
	if !w.check(err) {
		return
	}
	p.view = p.applier.View()
	p.hub = watch.NewHub(func() *state.View { return p.view }, watch.Options{RingBytes: w.ringBytes})
	p.replica, err = replica.New(replica.Config{
		ID: h.id, Origin: origin, Logger: slog.New(slog.DiscardHandler),
		Heartbeat: w.heartbeat, ElectionTimeout: w.electionTimeout(), RequestTimeout: w.requestTimeout,
		PipelineBytes: w.pipelineBytes, BacklogBytes: max(16*w.pipelineBytes, 64<<10),
		FlushEntries: w.flushEntries, CatchUpEntries: w.catchUpEntries, ReadApplied: p.readApplied,
	}, log, p.applier.View(), p.clock())
	if !w.check(err) {
		return
	}
	for _, other := range w.running() {
		w.after(w.upTo(4*w.network), func() {
			if other.alive() && p.alive() {
				other.tell(func() { other.replica.Gone(h.id); other.replica.Connected(h.id) })
				p.tell(func() { p.replica.Connected(other.host.id) })
			}
		})
	}
	h.process = p
	p.reportRoom()
	p.reportDurable()
	p.refuseRemoved()
	w.probe(p)
}

// crash ends a process and loses what it had not synced. Unless the whole
// machine died, the others find its port closed.
func (w *world) crash(h *host, silently bool) {
	p := h.process
	if p == nil {
		return
	}
	h.process = nil
	h.state.Crash()
	for _, waiting := range slices.Clone(p.calls) {
		p.answer(waiting, state.Result{Err: errCrashed})
	}
	if silently {
		return
	}
	for _, other := range w.running() {
		w.after(w.between(w.network, 3*w.network), func() {
			if h.process == nil {
				other.tell(func() { other.replica.Disconnected(h.id); other.replica.Gone(h.id) })
			}
		})
	}
}
