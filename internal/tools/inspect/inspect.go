// Package inspect asks a cluster who holds its leases and locks, and what became
// of the leases that ended. It only reads, and reports no value unless asked.
//
// From etcd, or a Tenure that lacks the histories, it reports what the public API
// gives, and a note says what is missing. Every text in a report is printable.
package inspect

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// All, as a limit, means that there is none.
const All = math.MaxInt64

// anySize lifts gRPC's limit on a response, which one long key can exceed.
var anySize = grpc.MaxCallRecvMsgSize(math.MaxInt32)

// Source is the member that is asked.
type Source struct {
	*probe.Member
	// Leaderless says that it has no leader, and so can tell only of its own state.
	Leaderless bool
}

// Connect returns the first of the targets that has a leader, or else the first
// that answers. The caller closes it.
func Connect(ctx context.Context, targets []probe.Target, access probe.Access) (Source, error) {
	var chosen Source
	var failures []error
	for _, target := range targets {
		m, st, err := probe.Dial(ctx, target, access)
		switch {
		case err != nil:
			failures = append(failures, err)
		case st.Leader != 0:
			if chosen.Member != nil {
				chosen.Close()
			}
			return Source{Member: m}, nil
		case chosen.Member == nil:
			chosen = Source{Member: m, Leaderless: true}
		default:
			m.Close()
		}
	}
	if chosen.Member == nil {
		return Source{}, errors.Join(failures...)
	}
	return chosen, nil
}

// Header is common to all reports.
type Header struct {
	// Time is the time of day on the member, to compare the other times with.
	Time time.Time `json:"time"`
	// Histories is set if the cluster records who did what, and when.
	Histories bool `json:"histories"`
	// Notes say what the report lacks, and why.
	Notes []string `json:"notes,omitempty"`
}

// leasesService is Tenure's service, or publicAPI in its place.
type leasesService = adminpb.LeasesClient

type headed interface{ GetHeader() *adminpb.LeasesHeader }

// session makes the calls of one report.
type session struct {
	Source
	// public is set once the member has turned out to lack Tenure's service.
	public *publicAPI
	header Header
}

// ask makes one call, through the public API if it must.
func ask[Request any, Response headed](
	ctx context.Context, s *session, method func(leasesService, context.Context, Request, ...grpc.CallOption) (Response, error), r Request,
) (Response, error) {
	var response Response
	var err error
	if s.public == nil {
		timed, cancel := context.WithTimeout(ctx, s.Timeout)
		defer cancel()
		response, err = method(adminpb.NewLeasesClient(s.ActiveConnection()), timed, r, anySize)
		if status.Code(err) == codes.Unimplemented {
			s.public = &publicAPI{member: s.Member}
		}
	}
	if s.public != nil {
		response, err = method(s.public, ctx, r)
	}
	if status.Code(err) == codes.PermissionDenied {
		return response, errors.New("permission denied: to see leases and locks takes the root role")
	}
	if err != nil {
		return response, fmt.Errorf("asking %s: %s", s.Endpoint, probe.Printable(probe.Cause(err)))
	}
	s.header = s.headerOf(response.GetHeader())
	return response, nil
}

func (s *session) headerOf(h *adminpb.LeasesHeader) Header {
	header := Header{Time: timeOf(h.GetUnixMillis()), Histories: h.GetRecording()}
	switch {
	case s.public != nil:
		header.Notes = append(header.Notes, "This server does not record who holds a lease, since when, or how it ended. Tenure does, from format 2.")
		header.Notes = append(header.Notes, s.public.notes...)
	case !header.Histories:
		header.Notes = append(header.Notes, "The cluster is at format 1, which does not record who holds a lease, since when, or how it ended.")
	}
	if s.Leaderless {
		header.Notes = append(header.Notes, "The member has no leader. This is its own state, which may be out of date.")
	}
	return header
}

// FormatID spells a lease's ID as etcdctl does.
func FormatID(id int64) string { return fmt.Sprintf("%016x", id) }

// ParseID reverses FormatID.
func ParseID(text string) (int64, error) {
	digits := strings.TrimPrefix(strings.TrimSpace(text), "0x")
	if id, err := strconv.ParseInt(digits, 16, 64); err == nil {
		return id, nil
	}
	// Some programs print a negative ID without its sign.
	if id, err := strconv.ParseUint(digits, 16, 64); err == nil {
		return int64(id), nil
	}
	if id, err := strconv.ParseInt(digits, 10, 64); err == nil {
		return 0, fmt.Errorf("the lease ID %s looks decimal: in hexadecimal it is %s", digits, FormatID(id))
	}
	return 0, fmt.Errorf("%.40q is not a lease ID: give up to 16 hexadecimal digits, as etcdctl prints them", text)
}

// Bytes is a key or a value, which may hold anything.
type Bytes struct {
	// Text is for reading. It is quoted and escaped as in Go, unless it is plain.
	Text string `json:"text"`
	// Exact is the bytes themselves.
	Exact []byte `json:"base64"`
}

// BytesOf describes a key or a value.
func BytesOf(b []byte) Bytes {
	text := string(b)
	// Plain text must not pass for quoted text, nor hide in the spaces around it.
	if text == "" || text[0] == '"' || strings.TrimSpace(text) != text {
		return Bytes{Text: strconv.Quote(text), Exact: append([]byte{}, b...)}
	}
	return Bytes{Text: probe.Printable(text), Exact: b}
}

// ParseBytes reverses the Text of BytesOf.
func ParseBytes(text string) ([]byte, error) {
	if !strings.HasPrefix(text, `"`) {
		return []byte(text), nil
	}
	unquoted, err := strconv.Unquote(text)
	if err != nil {
		return nil, errors.New(`text that starts with a quotation mark must be quoted as in Go, such as "/a\xff"`)
	}
	return []byte(unquoted), nil
}

func timeOf(unixMillis int64) time.Time {
	if unixMillis == 0 {
		return time.Time{}
	}
	return time.UnixMilli(unixMillis).UTC()
}
