// Package wire owns the formats of log entries and of messages between
// members. Decoding never trusts its input, and aliases it instead of copying.
package wire

// Kind says what a command does and what its body holds. The numbers are
// stored in the log and never change.
type Kind uint8

// Unless noted, the body is the etcdserverpb request of the same name.
const (
	Put           Kind = 1
	DeleteRange   Kind = 2
	Txn           Kind = 3
	Compact       Kind = 4
	LeaseGrant    Kind = 5 // The proposer has chosen the ID and raised the TTL to its minimum.
	LeaseRevoke   Kind = 6
	LeaseRenew    Kind = 7 // Lease IDs, eight big-endian bytes each.
	Alarm         Kind = 8
	Auth          Kind = 9  // Encoded by package auth.
	MemberPublish Kind = 10 // This and the next four are encoded by package member.
	MemberUpdate  Kind = 11
	MemberAdd     Kind = 12
	MemberPromote Kind = 13
	MemberRemove  Kind = 14
	FormatRaise   Kind = 15 // The new format, in one byte.
	Mirror        Kind = 16 // This and the next three are encoded by package state.
	MoveStep      Kind = 17
	MovePassed    Kind = 18
	MoveAsk       Kind = 19
	MemberJoin    Kind = 20 // Encoded by package member.
)

// Reconfigures reports whether the command changes who takes part in raft.
func (k Kind) Reconfigures() bool {
	return k == MemberAdd || k == MemberPromote || k == MemberRemove || k == MemberJoin
}

// Caller is who asked for a command. The zero value is an anonymous client.
type Caller struct {
	User string
	// Stamp is the auth revision at which the caller's token was issued, or
	// zero for a certificate.
	Stamp uint64
	// System marks the server's own work, which no permission governs.
	System bool
}

// TTL asks a Put or Txn for a new lease, which its puts that name none share. On
// a LeaseGrant it stands in for the request's whole seconds.
type TTL struct {
	Micros int64
	// Lease is the ID that the proposer suggests for the lease of a Put or Txn.
	Lease int64
}

// Command is one request to change the state.
type Command struct {
	// Origin names the process that waits for the result, and Seq the request
	// within it. Member is that process's member ID.
	Origin, Seq, Member uint64
	Kind                Kind
	Caller              Caller
	// TTL is zero if the command has none.
	TTL TTL
	// Client is an encoded Client, or empty. See NamesClient.
	Client string
	Body   []byte
}

// Entry is the payload of one raft entry. Everything that apply depends on is
// here, so members with different settings still agree.
type Entry struct {
	// ElapsedMicros advances the lease clock.
	ElapsedMicros int64
	// ExpiryBudget is the most leases that this entry may expire.
	ExpiryBudget int
	// QuotaBytes is the leader's limit on logical size. Zero means none.
	QuotaBytes int64
	Commands   []Command
	// UnixMillis is the leader's time of day, or zero. It goes into the histories of
	// leases and locks, and decides nothing. It belongs to format 2.
	UnixMillis int64
}
