package accounts

import "bytes"

// maxPrefixBytes bounds a prefix.
const maxPrefixBytes = 128

// Prefix returns the beginning of a key that says what kind of key it is.
//
// That is two segments of a path, or as many as end in a slash. Under a
// Kubernetes registry it is the resource, whatever that takes. A key that is no
// path is cut after its first colon or before its first digit.
func Prefix(key []byte) []byte {
	key = key[:min(len(key), maxPrefixBytes)]
	start := 0
	if len(key) > 0 && key[0] == '/' {
		start = 1
	}
	first, end := nextSegment(key, start)
	if end == start {
		return flatPrefix(key, start)
	}
	second, end := nextSegment(key, end)
	switch {
	case string(first) == "registry" || string(first) == "kubernetes.io":
		end = resourceEnd(key, second, end)
	case string(second) == "registry": // Clusters that share a store each have a name in front.
		third, afterThird := nextSegment(key, end)
		end = resourceEnd(key, third, afterThird)
	}
	return key[:end]
}

// nextSegment returns the segment that begins at start, and where the one after
// it begins. If no slash ends it, it returns nil and start.
func nextSegment(key []byte, start int) (segment []byte, end int) {
	length := bytes.IndexByte(key[start:], '/')
	if length < 0 {
		return nil, start
	}
	return key[start : start+length], start + length + 1
}

// resourceEnd returns where a Kubernetes resource's name ends, given its first
// segment and the end of that. An API group, which has a dot, comes before the
// resources in it, and "services" holds both specs and endpoints.
func resourceEnd(key, segment []byte, end int) int {
	if string(segment) == "services" || bytes.IndexByte(segment, '.') >= 0 {
		_, end = nextSegment(key, end)
	}
	return end
}

// flatPrefix keeps at least the first byte after start, so no prefix is empty.
func flatPrefix(key []byte, start int) []byte {
	for i := start + 1; i < len(key); i++ {
		switch c := key[i]; {
		case c == ':':
			return key[:i+1]
		case '0' <= c && c <= '9':
			return key[:i]
		}
	}
	return key
}
