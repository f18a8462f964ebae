// Package node runs one member. It gives the replica goroutines, disks, a network
// and a clock, and is what the API calls. Package replica makes the decisions;
// read its documentation first.
//
// Three goroutines carry every write, and each takes all that has queued since its
// last pass. So batches grow with the load, and a lone write waits for nothing.
//
//	loop.go      turns the replica, which nothing else touches
//	appender.go  writes and syncs the raft log
//	applier.go   changes the state and publishes views
//
// # One write
//
//  1. A client's goroutine calls [Node.Do], which puts a [Call] in the loop's inbox
//     and waits (call.go).
//  2. The loop submits it to the replica. On a follower, the turn's work is a
//     message for the leader, which package peer sends.
//  3. When the entry comes back, the loop hands it to the appender. The appender
//     syncs it and tells the loop, which can now acknowledge it.
//  4. When the entry has committed, the loop hands it to the applier. The applier
//     changes the state, publishes the new view with its events, and tells the loop.
//  5. The replica answers the request, and the loop wakes the client's goroutine.
//
// # One read
//
//  1. A client's goroutine calls [Node.Read]. On a cluster of one member, that
//     returns the current view at once.
//  2. Otherwise it waits at a barrier, with all the others that came since the loop's
//     last turn. The loop gives the replica one read for them all (read.go).
//  3. When the replica releases the read, every one of them takes the current view,
//     which is immutable, and searches it on its own goroutine.
//
// # Upkeep
//
// Other goroutines flush the state, announce the member, raise the format, watch the
// free space, compact, and compare hashes. [Node.Stop] waits for them all. If any
// goroutine fails, the member stops, and [Node.Err] says why.
package node
