// Package move decides how a cluster follows another, takes over from it, and hands
// over to another. It promises that at most one of the two takes writes, that no
// acknowledged write or renewal is lost between them, and that reads are
// linearizable across both, whichever process dies and whenever.
//
// The code waits only through its [Member] and its [Source]. It starts no goroutine
// and reads no clock, so the simulator runs exactly what production runs. Package
// mover supplies the real ones. The modes, and what apply allows in each, are in
// package state.
//
// # Following
//
// Every member has a [Passage], which passes its clients' writes and renewals to the
// source, and holds their reads until this cluster has the source's revision. The
// member that leads has a [Leader], whose tasks copy the source into the log
// (copy.go), look after it (survey.go), and serve the operator's requests.
//
// # A cutover
//
//  1. The operator's request goes into the log. The leader checks the source and
//     compares hashes, while writes go on (cutover.go).
//  2. It commits the mode Fencing, which numbers the attempt. Members now hold writes.
//  3. It fences the source under an ID that belongs to that attempt alone: etcd by
//     the CORRUPT alarm, and Tenure by freezing it. A write that meets the fence has
//     not applied, so its member holds that one too.
//  4. It reads the source's revision and leases once more, applies up to there, and
//     makes sure that its fence is the only one.
//  5. It commits the switch, and members run the writes that they held. If anything
//     fails it commits a refusal instead, and only then lifts the fence.
//
// The log takes one of the two and refuses the other. A new leader that finds the
// mode Fencing goes on from step 3.
//
// A fenced etcd still renews leases. So until the operator has stopped it, a lease
// that came from there expires only once etcd agrees that it is over (guard.go).
//
// # The way back
//
// The leader replays each revision to an etcd that was restored from this cluster's
// snapshot, and keeps its leases alive. When that is level it freezes this cluster,
// replays the rest, and commits the mode Following (back.go, replay.go).
package move
