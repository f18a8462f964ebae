package config

import (
	"fmt"
	"slices"
	"strings"
)

// suggest returns the end of an error message that offers the known word
// nearest to a mistyped one, or nothing if none is near.
func suggest(word string, known []string) string {
	const farthest = 3
	best := ""
	least := min(farthest, len(word)/3) + 1
	for _, k := range slices.Sorted(slices.Values(known)) {
		if len(word) > len(k)+farthest {
			continue
		}
		if d := editDistance(fold(word), fold(k)); d < least {
			best = k
			least = d
		}
	}
	if best == "" {
		return ""
	}
	return fmt.Sprintf("; did you mean %s?", best)
}

func fold(s string) string { return strings.ToLower(strings.ReplaceAll(s, "_", "-")) }

// editDistance counts insertions, deletions, substitutions and swaps of
// neighbours.
func editDistance(a, b string) int {
	older := make([]int, len(b)+1)
	prev := make([]int, len(b)+1)
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		older, prev, row = prev, row, older
		row[0] = i + 1
		for j := range len(b) {
			substitute := prev[j]
			if a[i] != b[j] {
				substitute++
			}
			row[j+1] = min(substitute, prev[j+1]+1, row[j]+1)
			if i > 0 && j > 0 && a[i] == b[j-1] && a[i-1] == b[j] {
				row[j+1] = min(row[j+1], older[j-1]+1)
			}
		}
	}
	return row[len(b)]
}
