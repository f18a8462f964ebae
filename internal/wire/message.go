package wire

import (
	"encoding/binary"
	"fmt"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

// Forward carries a follower's commands to the leader.
type Forward struct {
	// Term is the only term in which the commands may enter the log. Once the
	// sender has applied a later term, it therefore knows their fate.
	Term uint64
	// Origin and Number identify the batch, so that it is taken at most once.
	Origin, Number uint64
	Commands       []Command
}

// Message is what one member sends another. Exactly one field is set.
type Message struct {
	Raft    *raftpb.Message
	Forward *Forward
	Renewed *Renewed
	// Ping comes back in an Echo, to time the link and to notice a silent one.
	Ping uint64
}

const (
	raftMessage = 1 + iota
	forwardMessage
	pingMessage
	renewedMessage
)

// Size estimates the bytes that the message holds in memory.
func (m Message) Size() int {
	size := 128
	for _, e := range m.Raft.GetEntries() {
		size += 32 + len(e.GetData())
	}
	if m.Forward != nil {
		for i := range m.Forward.Commands {
			size += m.Forward.Commands[i].Size()
		}
	}
	if m.Renewed != nil {
		size += m.Renewed.size()
	}
	return size
}

// Urgent reports whether the message is small, and should overtake those that are
// not urgent. Among themselves, both sorts keep their order. An append is never
// urgent, even an empty one, since a follower refuses any that comes out of turn.
func (m Message) Urgent() bool {
	if m.Forward != nil {
		return m.Forward.OnlyRenews()
	}
	return m.Raft.GetType() != raftpb.MsgApp && m.Raft.GetType() != raftpb.MsgSnap
}

// AppendMessage adds m to a frame, which is a plain sequence of messages.
func AppendMessage(frame []byte, m Message) ([]byte, error) {
	switch {
	case m.Raft != nil:
		frame = binary.AppendUvarint(append(frame, raftMessage), uint64(proto.Size(m.Raft)))
		return proto.MarshalOptions{}.MarshalAppend(frame, m.Raft)
	case m.Forward != nil:
		frame = binary.AppendUvarint(append(frame, forwardMessage), m.Forward.Term)
		frame = binary.BigEndian.AppendUint64(frame, m.Forward.Origin)
		frame = binary.AppendUvarint(frame, m.Forward.Number)
		return appendCommands(frame, m.Forward.Commands), nil
	case m.Renewed != nil:
		return m.Renewed.appendTo(append(frame, renewedMessage)), nil
	default:
		return binary.AppendUvarint(append(frame, pingMessage), m.Ping), nil
	}
}

// NextMessage decodes the first message of a frame, and returns what follows.
func NextMessage(frame []byte) (m Message, rest []byte, err error) {
	d := decoder{rest: frame}
	switch d.byte() {
	case raftMessage:
		m.Raft = new(raftpb.Message)
		if err := proto.Unmarshal(d.bytes(), m.Raft); err != nil {
			return Message{}, nil, fmt.Errorf("%w: %w", ErrMalformed, err)
		}
	case forwardMessage:
		m.Forward = &Forward{Term: d.uint(), Origin: d.fixed(), Number: d.uint(), Commands: d.commands(nil)}
	case renewedMessage:
		m.Renewed = d.renewed()
	case pingMessage:
		m.Ping = d.uint()
	default:
		d.fail()
	}
	if d.failed {
		return Message{}, nil, ErrMalformed
	}
	return m, d.rest, nil
}

// Echo travels against the flow of a stream. An empty one says only that bytes
// are arriving.
type Echo struct {
	// Ping is that of a message which has arrived.
	Ping uint64
	// CallBack asks for a connection, which is to present this ticket.
	CallBack uint64
}

// Marshal encodes the echo. That of a ping alone is the ping's own message.
func (e Echo) Marshal() []byte {
	b := binary.AppendUvarint([]byte{pingMessage}, e.Ping)
	if e.CallBack != 0 {
		b = binary.AppendUvarint(b, e.CallBack)
	}
	return b
}

// UnmarshalEcho decodes an echo.
func UnmarshalEcho(data []byte) (Echo, error) {
	d := decoder{rest: data}
	if d.byte() != pingMessage {
		d.fail()
	}
	e := Echo{Ping: d.uint()}
	if len(d.rest) > 0 {
		e.CallBack = d.uint()
	}
	return e, d.finish()
}

// AppendRow adds one row of the store to a chunk of a snapshot.
func AppendRow(chunk, key, value []byte) []byte {
	return appendBytes(appendBytes(chunk, key), value)
}

// EachRow visits the rows of a chunk until visit fails.
func EachRow(chunk []byte, visit func(key, value []byte) error) error {
	for d := (decoder{rest: chunk}); len(d.rest) > 0; {
		key := d.bytes()
		value := d.bytes()
		if d.failed {
			return ErrMalformed
		}
		if err := visit(key, value); err != nil {
			return err
		}
	}
	return nil
}
