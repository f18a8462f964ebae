// Package archive is continuous backup. It writes a cluster's feed to a target,
// and rebuilds the cluster as it was at any revision or second.
//
// The feed is cut into segments, which are numbered and chained by their
// checksums. A runner creates each only if its number is free, so of two
// runners one writes and the other stands by. A base is a snapshot, taken while
// the segments go on. An unbroken run of segments, from its first base on, is a
// span, and every point in a span can be restored. When the feed is lost, the
// next segment begins a new span and records why.
//
// A target has these folders, in which N is a segment's number:
//
//	segments/N     one segment
//	segments/N-M   a pack, which is those segments end to end
//	parts/N-I      a piece of the snapshot that was taken after segment N
//	bases/N        that base's description, written once it is whole
//	verified/N     says that Verify found that base and its segments good
//	suspect/N      says that they were found damaged, so that nothing relies on them
//	expired/N      says that retention has deleted segments below N
//
// A runner keeps no state outside the target, and needs no private key. A reader
// checks all that it reads, and yields the whole point that was asked for or an
// error that names the nearest good one.
package archive
