package doctor

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// The survey's budget. Sizes can be learnt only by reading values, so a large
// prefix is sampled and the rest of it counted.
const (
	surveyRequests = 500
	surveyBytes    = 64 << 20
	surveyTime     = 5 * time.Second
	firstPageKeys  = 8
	pageKeys       = 128
	pageBytes      = 1 << 20
	sampleKeys     = 1000
	sampleBytes    = 4 << 20
	prefixesShown  = 10
)

// Prefixes says where the data is.
type Prefixes struct {
	// Top holds the prefixes with the most bytes and those with the most
	// keys, by falling size.
	Top []Prefix `json:"top"`
	// Keys is how many keys exist, and Surveyed how many the budget covered.
	Keys     int64 `json:"keys"`
	Surveyed int64 `json:"surveyed"`
	// Bytes is the size of the keys surveyed, with their current values.
	Bytes int64  `json:"bytes"`
	Error string `json:"error,omitempty"`
}

// Prefix is a group of keys. Bytes counts keys and current values.
type Prefix struct {
	Prefix    string `json:"prefix"`
	Keys      int64  `json:"keys"`
	Bytes     int64  `json:"bytes"`
	Estimated bool   `json:"bytes_estimated"`
}

type rangeFunc func(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error)

func rangeOn(m *probe.Member) rangeFunc {
	kv := pb.NewKVClient(m.ActiveConnection())
	return func(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
		a := ask(ctx, m, func(ctx context.Context) (*pb.RangeResponse, error) {
			return kv.Range(ctx, r, grpc.MaxCallRecvMsgSize(math.MaxInt32))
		})
		return a.value, rpctypes.Error(a.err)
	}
}

type survey struct {
	read   rangeFunc
	depth  int
	groups map[string]*Prefix
	next   []byte  // nil at the end of the keys
	within *Prefix // the large prefix being sampled, if any
	limit  int64

	total, bytes int64
	requests     int
}

func surveyPrefixes(ctx context.Context, read rangeFunc, depth int) Prefixes {
	s := &survey{read: read, depth: depth, groups: map[string]*Prefix{}, next: []byte{0}, limit: firstPageKeys}
	deadline := time.Now().Add(surveyTime)
	for s.next != nil && s.requests < surveyRequests && s.bytes < surveyBytes && time.Now().Before(deadline) {
		if err := s.step(ctx); err != nil {
			return Prefixes{Error: err.Error()}
		}
	}
	return s.result()
}

// step reads one page. Pages grow only within a prefix, whose values are likely
// to be of a size, and start small again after it.
func (s *survey) step(ctx context.Context) error {
	end := []byte{0}
	if s.within != nil {
		end = []byte(clientv3.GetPrefixRangeEnd(s.within.Prefix))
	}
	page, err := s.read(ctx, &pb.RangeRequest{Key: s.next, RangeEnd: end, Limit: s.limit, Serializable: true})
	if err != nil {
		return err
	}
	s.requests++
	if s.requests == 1 {
		s.total = page.Count
	}
	last, size := s.tally(page)
	s.bytes += size
	more := page.More && last != nil

	if g := s.within; g != nil && (!more || last == g && (g.Keys >= sampleKeys || g.Bytes >= sampleBytes)) {
		rest := page.Count - int64(len(page.Kvs))
		g.Bytes += rest * (g.Bytes / g.Keys)
		g.Keys += rest
		g.Estimated = rest > 0
		s.next = end
		s.within = nil
		s.limit = firstPageKeys
		return nil
	}
	if !more {
		s.next = nil
		return nil
	}
	s.next = append(bytes.Clone(page.Kvs[len(page.Kvs)-1].Key), 0)
	// Sampling the root would swallow every other prefix.
	if last.Keys >= firstPageKeys && strings.Trim(last.Prefix, "/") != "" {
		s.within = last
	}
	s.limit = max(1, min(pageKeys, 4*s.limit, s.limit*pageBytes/max(size, 1)))
	return nil
}

// tally adds a page to its prefixes, and returns the last of them and the page's size.
func (s *survey) tally(page *pb.RangeResponse) (last *Prefix, size int64) {
	for _, kv := range page.Kvs {
		name := prefixOf(kv.Key, s.depth)
		last = s.groups[name]
		if last == nil {
			last = &Prefix{Prefix: name}
			s.groups[name] = last
		}
		n := int64(len(kv.Key) + len(kv.Value))
		last.Keys++
		last.Bytes += n
		size += n
	}
	return last, size
}

// prefixOf cuts a key after depth path segments, or after its last slash.
func prefixOf(key []byte, depth int) string {
	end := 0
	for i := 0; i < len(key) && depth > 0; i++ {
		if key[i] == '/' {
			end = i + 1
			if i > 0 {
				depth--
			}
		}
	}
	return string(key[:end])
}

func (s *survey) result() Prefixes {
	p := Prefixes{Keys: s.total}
	var all []Prefix
	for _, g := range s.groups {
		all = append(all, *g)
		p.Surveyed += g.Keys
		p.Bytes += g.Bytes
	}
	if s.next == nil {
		p.Keys = p.Surveyed // keys may have come and gone since the first page
	}
	bySize := func(a, b Prefix) int { return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Prefix, b.Prefix)) }
	byKeys := func(a, b Prefix) int { return cmp.Or(cmp.Compare(b.Keys, a.Keys), bySize(a, b)) }
	for _, order := range []func(a, b Prefix) int{bySize, byKeys} {
		slices.SortFunc(all, order)
		p.Top = append(p.Top, all[:min(len(all), prefixesShown)]...)
	}
	slices.SortFunc(p.Top, bySize)
	p.Top = slices.Compact(p.Top)
	return p
}

func (p Prefixes) writeText(w io.Writer) {
	if p.Error != "" {
		fmt.Fprintf(w, "\nPrefixes not measured: %s\n", probe.Printable(p.Error))
		return
	}
	if len(p.Top) == 0 {
		fmt.Fprintln(w, "\nThe store has no keys.")
		return
	}
	fmt.Fprintln(w, "\nPREFIX\tKEYS\tBYTES")
	for _, g := range p.Top {
		about := ""
		if g.Estimated {
			about = "about "
		}
		fmt.Fprintf(w, "%s\t%d\t%s%s\n", cmp.Or(probe.Printable(g.Prefix), "(none)"), g.Keys, about, probe.Bytes(float64(g.Bytes)))
	}
	if p.Surveyed < p.Keys {
		fmt.Fprintf(w, "This covers the first %d of %d keys. A smaller --prefix-depth reaches further.\n", p.Surveyed, p.Keys)
	}
}
