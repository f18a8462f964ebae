package audit

import (
	"encoding/base64"
	"errors"
	"strconv"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/share"
)

// maxTextBytes is how much of a key, or of any other text, a line shows.
const maxTextBytes = 1024

// Event is one line of the log.
type Event struct {
	// Kind is a plain word.
	Kind string
	// Method is the call that the client made. The server's names need no escaping.
	Method string
	Client share.Identity
	// Automatic marks the member's own work, which has no client.
	Automatic bool
	// Key and End are a range, as etcd's requests give one.
	Key, End []byte
	// Count is how many keys were changed, and Revision the store's afterwards.
	Count, Revision int64
	// Lease is left out if it is zero.
	Lease int64
	// Details are the fields that only some kinds have.
	Details []Detail
	Err     error

	time time.Time
}

// Detail is a field of a line. One with no value is left out.
type Detail struct{ Name, Value string }

// Denied reports whether an error refuses a caller for who it is, or is not.
func Denied(err error) bool {
	switch status.Code(err) {
	case codes.PermissionDenied, codes.Unauthenticated:
		return true
	case codes.InvalidArgument:
		return errors.Is(err, rpctypes.ErrGRPCAuthFailed) || errors.Is(err, rpctypes.ErrGRPCUserEmpty) || errors.Is(err, rpctypes.ErrGRPCAuthOldRevision)
	default:
		return false
	}
}

func resultOf(err error) string {
	switch {
	case err == nil:
		return "ok"
	case Denied(err):
		return "denied"
	case status.Code(err) == codes.Unavailable:
		return "unknown" // A write that timed out may still take effect.
	default:
		return "failed"
	}
}

// clock writes times, and formats the date only once for each second.
type clock struct {
	second int64
	text   []byte
}

// appendTime adds a time as RFC 3339 has it, in UTC and to the microsecond.
func (c *clock) appendTime(b []byte, t time.Time) []byte {
	if t.Unix() != c.second || c.text == nil {
		c.second = t.Unix()
		c.text = t.UTC().AppendFormat(c.text[:0], "2006-01-02T15:04:05")
	}
	b = append(b, c.text...)
	// A leading 1 keeps the fraction's zeros, and then gives way to the point.
	point := len(b)
	b = strconv.AppendInt(b, int64(1e6+t.Nanosecond()/1e3), 10)
	b[point] = '.'
	return append(b, 'Z')
}

// appendLine encodes an event. It is written out by hand because encoding/json
// costs far more, and leaves some terminal controls unescaped.
func (e *Event) appendLine(b []byte, c *clock, ending []byte) []byte {
	b = c.appendTime(append(b, `{"time":"`...), e.time)
	b = append(append(b, `","event":"`...), e.Kind...)
	b = append(append(b, `","result":"`...), resultOf(e.Err)...)
	b = append(b, '"')
	b = appendText(b, "user", e.Client.User)
	b = appendText(b, "address", e.Client.Address)
	b = appendKey(b, "key", e.Key)
	b = appendKey(b, "range_end", e.End)
	b = strconv.AppendInt(append(b, `,"count":`...), e.Count, 10)
	b = strconv.AppendInt(append(b, `,"revision":`...), e.Revision, 10)
	if e.Lease != 0 {
		b = appendText(b, "lease", leaseText(e.Lease))
	}
	for _, d := range e.Details {
		b = appendIfSet(b, d.Name, d.Value)
	}
	if e.Err != nil {
		b = appendText(b, "error", status.Convert(e.Err).Message())
	}
	if e.Automatic {
		b = append(b, `,"automatic":true`...)
	}
	b = appendIfSet(b, "certificate", e.Client.Certificate)
	b = appendIfSet(b, "agent", e.Client.Agent)
	if e.Method != "" {
		b = append(append(b, `,"method":"`...), e.Method...)
		b = append(b, '"')
	}
	return append(b, ending...)
}

// lineEnding returns what all of a member's lines end with.
func lineEnding(member string) []byte { return append(appendText(nil, "member", member), "}\n"...) }

func appendIfSet(b []byte, name, text string) []byte {
	if text == "" {
		return b
	}
	return appendText(b, name, text)
}

// appendKey adds the exact bytes too, if the key is not text.
func appendKey(b []byte, name string, key []byte) []byte {
	if len(key) <= maxTextBytes && plainLength(key) == len(key) {
		b = append(appendName(b, name, ""), '"')
		return append(append(b, key...), '"')
	}
	b = appendText(b, name, string(key))
	if utf8.Valid(key) {
		return b
	}
	b = appendName(b, name, "_base64")
	b = base64.StdEncoding.AppendEncode(append(b, '"'), key[:min(len(key), maxTextBytes)])
	return append(b, '"')
}

func appendText(b []byte, name, text string) []byte {
	if len(text) > maxTextBytes {
		text = text[:maxTextBytes]
		b = append(appendName(b, name, "_cut"), "true"...)
	}
	return appendQuoted(appendName(b, name, ""), text)
}

func appendName(b []byte, name, suffix string) []byte {
	b = append(b, ',', '"')
	b = append(b, name...)
	b = append(b, suffix...)
	return append(b, '"', ':')
}

// needsNoEscape is true of the ASCII characters that stand for themselves.
var needsNoEscape = func() (table [256]bool) {
	for c := ' '; c <= '~'; c++ {
		table[c] = c != '"' && c != '\\'
	}
	return table
}()

// plainLength returns how many of a text's first bytes need no escape.
func plainLength[T string | []byte](text T) int {
	for i := range len(text) {
		if !needsNoEscape[text[i]] {
			return i
		}
	}
	return len(text)
}

// appendQuoted adds a JSON string in which all that is not printable is escaped,
// so that the log is safe to show in a terminal.
func appendQuoted(b []byte, text string) []byte {
	plain := plainLength(text)
	b = append(append(b, '"'), text[:plain]...)
	for _, r := range text[plain:] {
		switch {
		case r == '"' || r == '\\':
			b = append(b, '\\', byte(r))
		case unicode.IsPrint(r):
			b = utf8.AppendRune(b, r)
		default:
			b = appendEscaped(b, r)
		}
	}
	return append(b, '"')
}

func appendEscaped(b []byte, r rune) []byte {
	const digits = "0123456789abcdef"
	var space [2]uint16
	for _, unit := range utf16.AppendRune(space[:0], r) {
		b = append(b, '\\', 'u', digits[unit>>12], digits[unit>>8&15], digits[unit>>4&15], digits[unit&15])
	}
	return b
}
