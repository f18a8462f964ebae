// Package replica owns one member's part in consensus and the lease clock, as a
// step function. The caller gives it inputs, calls [Replica.Turn], and does the
// [Work] that comes back. It starts no goroutine and reads no clock, so the
// simulator runs exactly what production runs.
//
// It promises that a command applies at most once, that a read sees every write
// acknowledged before it, and that the lease clock never outruns real time.
//
// # One write
//
// Take a put that reaches a follower.
//
//  1. The caller passes it to [Replica.Submit]. At the next turn it joins the fair
//     queue of its class. If the window has room it goes on at once. If not, it
//     waits for its client's turn, or is refused (admission.go, fairqueue.go).
//  2. It gets a sequence number, and goes to the leader in a batch, by Work.Send.
//     The batch names the one term in which it may enter the log (request.go).
//  3. The leader's [Replica.Receive] queues it. The leader packs what has queued
//     into an entry, together with the time that has passed since its last entry,
//     and proposes that to raft (leader.go, leaderqueue.go, clock.go).
//  4. Every member finds the entry in Work.Appends. Its caller writes it with
//     [Persist], off the replica's goroutine, and reports back with
//     [Replica.Persisted]. Only then does the member acknowledge it (storage.go).
//  5. Once a quorum has, every member finds the entry in Work.Committed. Its caller
//     hands that to an [Applier], publishes the new view, and reports back with
//     [Replica.Applied] (applier.go).
//  6. The follower finds the put's sequence number among the results, and returns
//     the request in Work.Answered. Its own view already shows the put.
//
// If the leader changes, the follower waits until it has applied an entry of a later
// term. A put that has not applied by then never will, so it is safe to send again.
// Renewals take a shorter way back (renewal.go).
//
// # One read
//
//  1. The caller passes it to [Replica.Read].
//  2. The next turn asks the leader for its commit index, in one question for all
//     the reads that wait. The leader answers once a quorum has confirmed that it
//     still leads (read.go).
//  3. When the applied view has reached that index, the read comes back in
//     Work.Reads, and the caller serves it from the view.
//
// # The rest
//
// election.go elects a leader quickly when the last is known to be gone, and
// handover.go gives up the leadership of a member with a slow disk. membership.go
// keeps raft in line with the view, and format.go keeps the log within the cluster's
// format. retention.go decides how much log to keep, and snapshot.go serves a member
// that needs more. lateness.go measures how late leases really end.
package replica
