package move

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// liftInterval is how often a write tries a source whose fence is about to be lifted.
	liftInterval = 20 * time.Millisecond
	// maxPacing is the longest that a write waits for the replay of the way back.
	maxPacing = 2 * time.Second

	// A member tells the leader this often what it has passed on. It notes at most
	// maxPassed revisions and as many renewals, and the rest look like a straggler's.
	tellInterval = 250 * time.Millisecond
	maxPassed    = 1 << 15
)

// StandbyMetadata is the key under which a follower's calls to its source carry its
// FenceBase. A Tenure source that this very follower has frozen then answers as a
// fenced etcd does, and holds no call.
const StandbyMetadata = "tenure-follower-bin"

var (
	// ErrAskSource means that only the source can answer a read. See Passage.Fetch.
	ErrAskSource = status.Error(codes.Unavailable, "tenure: this cluster is copying its source again, and cannot serve this call until it has caught up")
	// ErrStandby refuses a write or a renewal.
	ErrStandby = status.Error(codes.FailedPrecondition, "tenure: this cluster is a standby and takes no writes; use its source, or promote it with `tenure move cutover`")

	errHeld = status.Error(codes.Unavailable, "tenure: the request was held for a move that has not ended, and had no effect; see `tenure move status`")
	// errFirstLoad is for a member that lacks --follow, and opened its API before the
	// cluster began to follow. Until the source's users arrive, it would let anyone in.
	errFirstLoad = status.Error(codes.Unavailable, "tenure: this cluster is copying its source, and serves nothing until it has caught up")
	errNoTTL     = status.Error(codes.FailedPrecondition, "tenure: a write cannot have tenure-ttl until the cutover")
	// errLookAgain means that nothing was done, and that the mode may have changed.
	errLookAgain = errors.New("look again")
)

func errDiverged(why string) error {
	return status.Error(codes.FailedPrecondition, "tenure: this cluster no longer follows its source: "+why)
}

// Passage takes the calls of one member's clients to the cluster that decides them.
// It is safe for concurrent use.
type Passage struct {
	member  Member
	timeout time.Duration

	mu     sync.Mutex
	passed state.Passed
}

// NewPassage returns a passage whose calls wait for at most the timeout.
func NewPassage(member Member, timeout time.Duration) *Passage {
	return &Passage{member: member, timeout: timeout}
}

// Write carries out a command for which state.IsWrite holds. It applies at most
// once, and by the time of the answer this member's view shows it, unless the
// cluster is loading.
func (p *Passage) Write(ctx context.Context, c wire.Command) (state.Result, error) {
	return p.route(ctx, c, state.Mode.Writes, p.passWrite)
}

// Renew renews some leases. The result has a TTL for each.
func (p *Passage) Renew(ctx context.Context, ids []int64) (state.Result, error) {
	return p.route(ctx, wire.Renewal(ids), state.Mode.Decides, p.passRenewal)
}

type passer func(context.Context, *state.View, *wire.Command) (state.Result, error)

// route goes by the member's own view, which may be old. That is safe, because the
// cluster that no longer decides refuses the command.
func (p *Passage) route(ctx context.Context, c wire.Command, runsHere func(state.Mode) bool, pass passer) (state.Result, error) {
	limited, cancel := p.member.WithTimeout(ctx, p.timeout)
	defer cancel()
	for {
		var result state.Result
		var err error
		switch view := p.member.View(); {
		case runsHere(view.Move.Mode):
			p.pace(ctx, view, c.Kind)
			result, err = p.member.Do(ctx, c)
			if errors.Is(err, state.ErrNotOwn) {
				err = errLookAgain
			}
		case isFromFreezer(ctx, view.Move):
			err = rpctypes.ErrGRPCCorrupt
		case !view.Move.Mode.Follows():
			err = p.hold(limited, view)
		case view.Move.FirstLoad():
			err = errFirstLoad
		case view.Move.Standby || view.Move.Diverged != "":
			err = p.refuse(limited, view)
		default:
			result, err = pass(limited, view, &c)
		}
		if !errors.Is(err, errLookAgain) {
			return result, err
		}
	}
}

func isFromFreezer(ctx context.Context, move *state.Move) bool {
	return move.FrozenBy != 0 && slices.ContainsFunc(metadata.ValueFromIncomingContext(ctx, StandbyMetadata), func(value string) bool {
		base, ok := parseFenceBase(value)
		return ok && move.FrozenFor(base)
	})
}

// pace slows writes that would outrun the replay of the way back.
func (p *Passage) pace(ctx context.Context, view *state.View, kind wire.Kind) {
	hasRoom := func(v *state.View) bool { return v.Move.Ceiling == 0 || v.KV.Revision() < v.Move.Ceiling }
	if hasRoom(view) || kind != wire.Put && kind != wire.Txn && kind != wire.DeleteRange {
		return
	}
	ctx, cancel := p.member.WithTimeout(ctx, maxPacing)
	defer cancel()
	_, _ = p.member.Await(ctx, hasRoom) // When the time is up, the write goes ahead.
}

// hold waits for the move to go on from a view.
func (p *Passage) hold(ctx context.Context, view *state.View) error {
	if _, err := p.member.Await(ctx, func(v *state.View) bool { return v.Move.Epoch != view.Move.Epoch }); err != nil {
		return errHeld
	}
	return errLookAgain
}

// movedOn reports whether the cluster is known to have left the epoch of a view.
func (p *Passage) movedOn(ctx context.Context, view *state.View) bool {
	current, err := p.member.Read(ctx)
	return err == nil && current.Move.Epoch != view.Move.Epoch
}

// refuse turns a command away from a cluster that passes none on, unless it is
// being promoted or has been.
func (p *Passage) refuse(ctx context.Context, view *state.View) error {
	switch {
	case view.Move.Mode == state.Fencing:
		return p.hold(ctx, view)
	case p.movedOn(ctx, view):
		return errLookAgain
	case view.Move.Standby:
		return ErrStandby
	}
	return errDiverged(view.Move.Diverged)
}

func (p *Passage) passWrite(ctx context.Context, view *state.View, c *wire.Command) (state.Result, error) {
	if view.Move.Mode == state.Fencing {
		return state.Result{}, p.hold(ctx, view)
	}
	request, err := p.prepare(ctx, view, c)
	if err != nil {
		return state.Result{}, err
	}
	response, err := p.member.Source(view.Move).Call(ctx, request)
	if err != nil {
		return state.Result{}, p.explain(ctx, view, err)
	}
	revision := HeaderOf(response).GetRevision()
	if changesKeys(response) {
		p.note(&p.passed.Revisions, revision)
	}
	var compacted int64
	if r, ok := request.(*pb.CompactionRequest); ok {
		compacted = r.Revision
	}
	_, err = p.catchUp(ctx, view, revision, compacted)
	return state.Result{Response: response, Revision: revision, Passed: true}, err
}

// prepare returns the request to pass on. The source sees only this member's
// credentials, so the caller's rights are judged here.
func (p *Passage) prepare(ctx context.Context, view *state.View, c *wire.Command) (proto.Message, error) {
	if c.TTL != (wire.TTL{}) {
		if p.movedOn(ctx, view) {
			return nil, errLookAgain
		}
		return nil, errNoTTL
	}
	request, denied := view.Authorize(c)
	if denied != nil {
		current, err := p.member.Read(ctx)
		if err != nil {
			return nil, denied
		}
		return current.Authorize(c)
	}
	if _, compacts := request.(*pb.CompactionRequest); compacts {
		// A compaction of revisions that are still on their way would force a new load.
		if _, err := p.confirm(ctx, view); err != nil && !errors.Is(err, ErrAskSource) {
			return nil, err
		}
	}
	return request, nil
}

// explain decides what becomes of a write that the source did not acknowledge. Only
// a refusal by the fence, or by a source that has become our standby, shows that it
// did not apply. After any other failure it may have, and must not be repeated.
func (p *Passage) explain(ctx context.Context, view *state.View, err error) error {
	if !errors.Is(err, rpctypes.ErrGRPCCorrupt) && !errors.Is(err, ErrStandby) {
		return err
	}
	current, readErr := p.member.Read(ctx)
	switch {
	case readErr != nil:
		return errHeld
	case current.Move.Epoch != view.Move.Epoch:
		return errLookAgain
	case view.Move.Attempts == 0 || errors.Is(err, ErrStandby):
		return err
	case p.member.Sleep(ctx, liftInterval) != nil:
		return errHeld
	}
	return errLookAgain
}

// catchUp waits for a revision, and a compaction, that the source named in answer to
// a call which was made after the given view.
func (p *Passage) catchUp(ctx context.Context, before *state.View, revision, compacted int64) (*state.View, error) {
	if revision < before.KV.Revision() && before.Move.Mode != state.Loading {
		return nil, errDiverged("its revision has gone back")
	}
	view, err := p.member.Await(ctx, func(v *state.View) bool {
		return v.Move.Mode == state.Loading || v.KV.Revision() >= revision && max(v.KV.Compacted(), 0) >= compacted
	})
	if err != nil {
		return nil, rpctypes.ErrGRPCTimeout
	}
	return view, nil
}

// passRenewal counts the source's answer only if the switch, which fills every
// lease, is still to come. A fenced etcd goes on renewing.
func (p *Passage) passRenewal(ctx context.Context, view *state.View, c *wire.Command) (state.Result, error) {
	ids := slices.Collect(c.RenewedIDs())
	ttls, err := p.member.Source(view.Move).Renew(ctx, ids)
	if errors.Is(err, rpctypes.ErrGRPCCorrupt) || errors.Is(err, ErrStandby) {
		return state.Result{}, p.explain(ctx, view, err)
	}
	p.note(&p.passed.Renewed, ids...)
	current, readErr := p.member.Read(ctx)
	switch {
	case readErr != nil:
		return state.Result{}, readErr
	case !current.Move.Mode.Follows() || current.Move.Sources != view.Move.Sources:
		return state.Result{}, errLookAgain
	}
	return state.Result{TTLs: ttls, Revision: current.KV.Revision()}, err
}

// Confirm takes a view that is linearizable within this cluster, and returns one
// that is across both. The cluster's own read must come first: it shows that no
// switch had been acknowledged when the caller's read began.
func (p *Passage) Confirm(ctx context.Context, view *state.View) (*state.View, error) {
	ctx, cancel := p.member.WithTimeout(ctx, p.timeout)
	defer cancel()
	for {
		confirmed, err := p.confirm(ctx, view)
		if !errors.Is(err, errLookAgain) {
			return confirmed, err
		}
		view = p.member.View()
	}
}

func (p *Passage) confirm(ctx context.Context, view *state.View) (*state.View, error) {
	switch move := view.Move; {
	case move.Mode.Decides() || isFromFreezer(ctx, move):
		return view, nil
	case move.Mode == state.Frozen:
		return nil, p.hold(ctx, view)
	case move.Diverged != "":
		return nil, errDiverged(move.Diverged)
	case move.Mode == state.Loading:
		return nil, ErrAskSource
	}
	header, err := p.member.Source(view.Move).Head(ctx)
	if err != nil && !p.member.View().Move.Mode.Follows() {
		return nil, errLookAgain
	}
	if err != nil {
		return nil, err
	}
	view, err = p.catchUp(ctx, view, header.Revision, 0)
	if err == nil && view.Move.Mode == state.Loading {
		return nil, ErrAskSource
	}
	return view, err
}

// Fetch has the source answer a read that met ErrAskSource. The caller judges its
// client's rights.
func (p *Passage) Fetch(ctx context.Context, request proto.Message) (proto.Message, error) {
	ctx, cancel := p.member.WithTimeout(ctx, p.timeout)
	defer cancel()
	move := p.member.View().Move
	if move.Diverged != "" {
		return nil, errDiverged(move.Diverged)
	}
	if move.FirstLoad() {
		return nil, errFirstLoad
	}
	return p.member.Source(move).Call(ctx, request)
}

func (p *Passage) note(list *[]int64, items ...int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	*list = append(*list, items[:min(len(items), maxPassed-len(*list))]...)
}

// Tell tells the leader what this member passes on, until ctx ends.
func (p *Passage) Tell(ctx context.Context) {
	for p.member.Sleep(ctx, tellInterval) == nil {
		p.mu.Lock()
		passed := p.passed
		p.passed = state.Passed{}
		p.mu.Unlock()
		if len(passed.Revisions)+len(passed.Renewed) > 0 {
			// If this is lost, a cutover waits until the false stragglers are forgotten.
			_, _ = p.member.Do(ctx, passed.Command())
		}
	}
}
