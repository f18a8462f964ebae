package sim

import (
	"errors"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// record wants one history: the side that decides adds to it, and the other repeats it.
func (g *migration) record(events []mvcc.Event, decides bool) {
	decoded := g.decode(events)
	if len(decoded) == 0 {
		return
	}
	first := decoded[0].Revision
	if !decides {
		g.check(g.history.CheckWatch("", first-1, decoded[len(decoded)-1].Revision, decoded))
		return
	}
	if last := len(g.history) - 1; last >= 0 && first != g.history[last].Revision+1 {
		g.check(fmt.Errorf("one history: revision %d was made after %d", first, g.history[last].Revision))
	}
	g.history = append(g.history, decoded...)
	for _, c := range g.clusters() {
		c.oracle.log = g.history
	}
}

func (g *migration) noteExpiry(id int64) {
	g.note("expiry", id)
	if l := g.leases.byID[id]; l.ended == 0 {
		l.ended = g.now
	}
}

// auditMove looks at what an entry did in one of the clusters.
func (g *migration) auditMove(c *world, before *state.View, outcome state.Outcome) {
	from := before.Move
	to := outcome.View.Move
	g.record(outcome.Events, from.Mode.Writes() || to.Mode.Writes())
	for _, l := range outcome.Expired {
		g.noteExpiry(l.ID)
	}
	if to.Diverged != "" {
		g.check(errors.New("a source that was never restored was given up: " + to.Diverged))
	}
	if h := to.Report.Hashes; h.Revision != 0 && h.Problem == "" && !h.Agree {
		g.check(fmt.Errorf("the hashes differ at revision %d", h.Revision))
	}
	if to.Report.Held > from.Report.Held {
		g.note("lease held by the guard")
	}
	if to.Answered > from.Answered && to.Refusal != "" {
		g.log("refused: %s", to.Refusal)
	}
	if from.Mode == to.Mode {
		return
	}
	g.note(fmt.Sprintf("from %s to %s", from.Mode, to.Mode), outcome.View.KV.Revision())
	g.strikeSoon()
	switch {
	case to.Mode == state.Guarding && g.peer != nil:
		g.switches++
		g.check(checkCopy(g.otherThan(c).oracle.machine.View(), before))
	case to.Mode == state.Guarding:
		g.switches++
		g.etcd.superseded = true
		g.check(checkCopy(g.etcd.View(), before))
	case from.Mode == state.Frozen && to.Mode == state.Following && g.peer == nil:
		g.note("handed over to etcd")
		g.etcd.private = false
		g.check(checkCopy(before, g.etcd.View()))
	}
	g.check(g.checkOneDecides())
}

// checkCopy wants all the keys and leases of an original.
func checkCopy(original, copied *state.View) error {
	everything := &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}}
	want, err := original.KV.Range(everything)
	if err != nil {
		return err
	}
	if got, err := copied.KV.Range(everything); err != nil || !proto.Equal(got, want) || original.KV.Revision() != copied.KV.Revision() {
		return fmt.Errorf("nothing lost: the keys at revision %d are not those at %d", copied.KV.Revision(), original.KV.Revision())
	}
	for l := range original.Leases.All() {
		if have, _ := copied.Leases.Get(l.ID); have.TTL() != l.TTL() {
			return fmt.Errorf("nothing lost: lease %d has a TTL of %d s, and had %d", l.ID, have.TTL(), l.TTL())
		}
	}
	return nil
}

func (g *migration) checkOneDecides() error {
	deciders := 0
	for _, c := range g.clusters() {
		started := c == g.peer || c.move().FenceBase != 0
		if started && c.move().Mode.Decides() && slices.ContainsFunc(c.hosts, func(h *host) bool { return !h.retired }) {
			deciders++
		}
	}
	for _, e := range g.etcds {
		if e.takesWrites() {
			deciders++
		}
	}
	if deciders > 1 {
		return errors.New("one side decides: both would take writes")
	}
	return nil
}

func (g *migration) checkOutcome() (err error) {
	if g.failure != nil {
		return nil
	}
	if g.peer != nil {
		g.ops = append(g.ops, g.peer.ops...)
		err = errors.Join(g.peer.checkStores(), g.peer.failure)
	}
	return errors.Join(err, g.checkStores(), g.checkHistory(), g.checkLeases(), g.checkLocks())
}
