package probe

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"sync"
	"unique"
)

// Heap is what a Go server holds straight after a garbage collection.
type Heap struct {
	// LiveBytes is exact.
	LiveBytes float64
	// ByFunction estimates, from the runtime's samples, the live bytes that
	// each function allocated. The standard library's allocations are
	// charged to its caller.
	ByFunction map[string]float64
	// Grain is how many bytes one of those samples stands for.
	Grain float64
}

// Heap forces a collection and reads the heap profile. It asks for the text
// form, since only that carries the exact live size beside the samples.
//
// It calls measured exactly once, as soon as the server has taken its figures
// or the request has failed. Writing out the profile takes much longer.
func (m *Member) Heap(ctx context.Context, measured func()) (Heap, error) {
	measured = sync.OnceFunc(measured)
	defer measured()
	return fetch(ctx, m, "/debug/pprof/heap?gc=1&debug=1", func(r io.Reader) (Heap, error) {
		measured()
		return parseHeap(r)
	})
}

func parseHeap(r io.Reader) (Heap, error) {
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, 1<<20)
	lines.Scan()
	_, header, _ := strings.Cut(lines.Text(), "@ heap/")
	twiceRate, err := strconv.ParseFloat(header, 64)
	if err != nil {
		return Heap{}, errors.New("the answer is not a Go heap profile")
	}
	h := Heap{ByFunction: map[string]float64{}, Grain: twiceRate / 2}
	var unassigned float64 // the current record's bytes, until a frame claims them
	var leaf string
	assign := func(function string) {
		if unassigned > 0 && function != "" {
			// A long run keeps hundreds of profiles, and a substring would pin its line.
			h.ByFunction[unique.Make(function).Value()] += unassigned
		}
		unassigned = 0
		leaf = ""
	}
	for lines.Scan() {
		switch line := lines.Bytes(); {
		case len(line) == 0:
			assign(leaf)
		case line[0] != '#':
			unassigned = recordBytes(string(line), h.Grain)
		case len(line) > 1 && line[1] == '\t':
			if unassigned == 0 {
				continue
			}
			function := frameFunction(string(line))
			if leaf == "" {
				leaf = function
			}
			if !standardLibrary(function) {
				assign(function)
			}
		default:
			if _, err := fmt.Sscanf(string(line), "# HeapAlloc = %f", &h.LiveBytes); err == nil {
				return h, nil
			}
		}
	}
	return Heap{}, errors.Join(errors.New("the heap profile is cut short"), lines.Err())
}

// recordBytes reads "objects: bytes [...]" and undoes the sampling, under which
// an object of a given size is seen with probability 1-exp(-size/rate).
func recordBytes(line string, rate float64) float64 {
	var objects, bytes int64
	if _, err := fmt.Sscanf(line, "%d: %d", &objects, &bytes); err != nil || objects <= 0 || bytes <= 0 {
		return 0
	}
	if rate <= 1 {
		return float64(bytes)
	}
	return float64(bytes) / -math.Expm1(-float64(bytes)/float64(objects)/rate)
}

// frameFunction reads "#\taddress\tfunction+offset\tfile:line".
func frameFunction(line string) string {
	fields := strings.Split(line, "\t")
	if len(fields) < 3 {
		return ""
	}
	function, _, _ := strings.Cut(fields[2], "+0x")
	return function
}

// standardLibrary relies on the rule that only other modules' paths start with
// a domain name.
func standardLibrary(function string) bool {
	first, _, nested := strings.Cut(function, "/")
	if !nested {
		return !strings.HasPrefix(function, "main.")
	}
	return !strings.Contains(first, ".")
}
