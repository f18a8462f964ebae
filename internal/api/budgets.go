package api

import (
	"math"
	"time"

	"golang.org/x/time/rate"

	"github.com/tenure-db/tenure/internal/share"
)

const (
	// streamBytes and watcherBytes are about what a stream and a watcher take,
	// and so say how many fit a part of the memory limit.
	streamBytes  = 32 << 10
	watcherBytes = 512
	// largestResponseBytes leaves a response's framing room within gRPC's 2 GiB.
	largestResponseBytes = math.MaxInt32 - 128<<20
	// longestReadWait is how long a large response waits behind those of others.
	longestReadWait = time.Minute
	// longestReadPause allows for a client that empties its socket's buffers in
	// a burst, and then rests for some seconds.
	longestReadPause = 10 * time.Second
)

// budgets holds all that clients share, apart from the node's queue of writes.
type budgets struct {
	// calls is the bytes of calls in progress: their requests, and the
	// responses that no other budget covers.
	calls *share.Pool
	// reads and events are the bytes of large responses and of watch responses.
	reads, events *share.Pool
	// json is the bytes of the requests that the gateway holds.
	json              *share.Pool
	streams, watchers *share.Pool
}

// fitted returns a default, or so many sixteenths of the memory limit, counted
// in units of unitBytes, if that is less.
func (o Options) fitted(standard, sixteenths, unitBytes int64) int64 {
	if o.MemoryLimitBytes == 0 {
		return standard
	}
	return min(standard, max(o.MemoryLimitBytes/16*sixteenths/unitBytes, 1))
}

// maxResponseBytes bounds one response, since that may exceed its budget.
func (o Options) maxResponseBytes() int64 { return o.fitted(largestResponseBytes, 8, 1) }

func newBudgets(o Options, m *metrics, patience time.Duration) budgets {
	warnings := &rate.Sometimes{Interval: time.Second}
	pool := func(resource string, options share.Options) *share.Pool {
		options.OnEviction = func(client string, held int64) {
			warnings.Do(func() {
				o.Logger.Warn("ended a client's calls to make room", "client", client, "resource", resource, "held", held, "limit", options.Limit)
			})
		}
		p := share.NewPool(options)
		m.export(resource, p)
		return p
	}
	// A call that waits may hold a window's worth that is not yet charged, so
	// only as many wait as fit a quarter of the budget.
	waitingCalls := int(max(o.CallBudgetBytes/4/streamWindowBytes, 1))
	return budgets{
		calls:    pool("call_bytes", share.Options{Limit: o.CallBudgetBytes, AllowOversize: true, Patience: patience, MaxWaiting: waitingCalls}),
		reads:    pool("read_bytes", share.Options{Limit: o.ReadBudgetBytes, AllowOversize: true, Patience: patience, ExtraPatience: max(longestReadWait-patience, 0), ReaderStallAfter: longestReadPause}),
		events:   pool("watch_bytes", share.Options{Limit: o.WatchBudgetBytes, AllowOversize: true}),
		json:     pool("json_bytes", share.Options{Limit: o.fitted(128<<20, 1, 1), AllowOversize: true, Patience: patience, MaxWaiting: waitingCalls}),
		streams:  pool("streams", share.Options{Limit: o.MaxStreams}),
		watchers: pool("watchers", share.Options{Limit: o.MaxWatchers}),
	}
}

// JSONBudget returns the budget for the requests that the gateway holds.
func (a *API) JSONBudget() *share.Pool { return a.budgets.json }
