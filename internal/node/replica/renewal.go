package replica

import (
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// A member answers a command from its own apply, so that its view shows the effect.
// A renewal has no effect that a client could miss, and must not wait for a disk
// or a link that the quorum does not need. So the leader answers it too, and the
// first answer counts.

// followersRenewals picks the renewals that their members may hear about from the
// leader. Members of format 1 do not know that message.
func (r *Replica) followersRenewals(commands []wire.Command) (renewals []wire.Command) {
	if r.view.Cluster.Format < wire.Format2 {
		return nil
	}
	for i := range commands {
		if c := &commands[i]; c.Kind == wire.LeaseRenew && c.Member != r.cfg.ID {
			renewals = append(renewals, *c)
		}
	}
	return renewals
}

// answerRenewals tells followers of renewals that have applied. The view may be a
// few entries later. A lease that it has was renewed or granted since the renewal
// was sent, and one that it lacks is gone, so either answer is true.
func (r *Replica) answerRenewals(renewals []wire.Command) {
	if !r.view.Move.Mode.Decides() {
		return
	}
	var answer *wire.Renewed
	for i := range renewals {
		c := &renewals[i]
		if answer == nil || answer.Origin != c.Origin {
			answer = &wire.Renewed{Origin: c.Origin, Revision: r.view.KV.Revision()}
			r.send(c.Member, wire.Message{Renewed: answer})
		}
		ttls := make([]int64, 0, len(c.Body)/8)
		for id := range c.RenewedIDs() {
			l, _ := r.view.Leases.Get(id)
			ttls = append(ttls, l.TTL())
		}
		answer.Results = append(answer.Results, wire.RenewalResult{Seq: c.Seq, TTLs: ttls})
	}
}

// takeRenewed answers the renewals that this member has yet to apply.
func (r *Replica) takeRenewed(answer *wire.Renewed) {
	if answer.Origin != r.cfg.Origin {
		return
	}
	for _, result := range answer.Results {
		req := r.requests.find(result.Seq)
		if req != nil && isRenewal(req) && len(result.TTLs) == len(req.Command.Body)/8 {
			r.finish(req, state.Result{Seq: result.Seq, Revision: answer.Revision, TTLs: result.TTLs})
		}
	}
}

// isRenewal picks the one kind of command that is harmless to apply twice.
func isRenewal(req *Request) bool { return req.Command.Kind == wire.LeaseRenew }
