package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"
	"unicode"

	"go.yaml.in/yaml/v3"
)

const maxFileBytes = 1 << 20

var errNanoseconds = errors.New("would mean nanoseconds")

// fileGroups maps the nested keys of etcd's file to settings. An empty name is
// a key that etcd reads and then makes no use of.
var fileGroups = map[string]map[string]string{
	"client-transport-security": {
		"cert-file": "cert-file", "key-file": "key-file",
		"client-cert-file": "client-cert-file", "client-key-file": "client-key-file",
		"trusted-ca-file": "trusted-ca-file", "ca-file": "trusted-ca-file", "crl-file": "client-crl-file",
		"client-cert-auth": "client-cert-auth", "auto-tls": "auto-tls",
		"allowed-cn": "client-cert-allowed-cn", "allowed-hostname": "client-cert-allowed-hostname",
		"skip-client-san-verification": "",
	},
	"peer-transport-security": {
		"cert-file": "peer-cert-file", "key-file": "peer-key-file",
		"client-cert-file": "peer-client-cert-file", "client-key-file": "peer-client-key-file",
		"trusted-ca-file": "peer-trusted-ca-file", "ca-file": "peer-trusted-ca-file", "crl-file": "peer-crl-file",
		"client-cert-auth": "peer-client-cert-auth", "peer-client-cert-auth": "peer-client-cert-auth", "auto-tls": "peer-auto-tls",
		"allowed-cn": "peer-cert-allowed-cn", "allowed-hostname": "peer-cert-allowed-hostname",
		"skip-client-san-verification": "peer-skip-client-san-verification",
	},
	"socket-options": {"reuse-port": "socket-reuse-port", "reuse-address": "socket-reuse-address"},
}

// A fileReader turns a YAML document into assignments.
type fileReader struct {
	loader
	path  string
	given []assignment
}

func (l loader) readFile(path string) ([]assignment, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("configuration file: %w", err)
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if err != nil {
		return nil, fmt.Errorf("configuration file: %w", err)
	}
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s is over 1 MiB, too large for a configuration file", path)
	}
	return l.readYAML(path, data)
}

func (l loader) readYAML(path string, data []byte) ([]assignment, error) {
	documents, err := decode(data)
	if err != nil {
		return nil, fmt.Errorf("%s is not valid YAML: %w", path, err)
	}
	r := &fileReader{loader: l, path: path}
	for i, doc := range documents {
		if i > 0 {
			return nil, r.errorAt(doc, "a second document starts here; the file must hold one")
		}
		if err := r.eachPair(doc, r.readTopLevel); err != nil {
			return nil, err
		}
	}
	if len(r.given) == 0 {
		r.warnf("%s holds no settings; using the defaults", path)
	}
	return r.given, nil
}

// decode returns the root of each document that is not empty.
func decode(data []byte) ([]*yaml.Node, error) {
	var roots []*yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	for {
		var doc yaml.Node
		err := decoder.Decode(&doc)
		if errors.Is(err, io.EOF) {
			return roots, nil
		}
		if err != nil {
			return nil, err
		}
		if root := doc.Content[0]; !isEmpty(root) {
			roots = append(roots, root)
		}
	}
}

func isEmpty(n *yaml.Node) bool {
	return n.Kind == yaml.ScalarNode && (n.ShortTag() == "!!null" || strings.TrimSpace(n.Value) == "")
}

func dealias(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func (r *fileReader) errorAt(n *yaml.Node, format string, args ...any) error {
	return fmt.Errorf("%s:%d: %w", r.path, n.Line, fmt.Errorf(format, args...))
}

func (r *fileReader) warnAt(n *yaml.Node, format string, args ...any) {
	r.warnf("%v", r.errorAt(n, format, args...))
}

// eachPair visits a mapping, and the keys that it takes from another with "<<".
func (r *fileReader) eachPair(n *yaml.Node, visit func(key, val *yaml.Node) error) error {
	if isEmpty(n) {
		return nil
	}
	if n.Kind != yaml.MappingNode {
		return r.errorAt(n, `want lines of the form "key: value"`)
	}
	var own, merged [][]*yaml.Node
	for pair := range slices.Chunk(n.Content, 2) {
		if base := dealias(pair[1]); pair[0].Value == "<<" && base.Kind == yaml.MappingNode {
			merged = slices.AppendSeq(merged, slices.Chunk(base.Content, 2))
		} else {
			own = append(own, pair)
		}
	}
	merged = slices.DeleteFunc(merged, func(m []*yaml.Node) bool {
		return slices.ContainsFunc(own, func(o []*yaml.Node) bool { return o[0].Value == m[0].Value })
	})
	for _, pair := range slices.Concat(merged, own) {
		if err := visit(pair[0], dealias(pair[1])); err != nil {
			return err
		}
	}
	return nil
}

func (r *fileReader) readTopLevel(key, val *yaml.Node) error {
	spelling := strings.ToLower(key.Value) // etcd ignores the case of keys.
	if group, ok := fileGroups[spelling]; ok {
		return r.eachPair(val, func(k, v *yaml.Node) error { return r.readNested(spelling, group, k, v) })
	}
	name, ok := r.resolve(spelling)
	switch {
	case spelling == "discovery-config":
		return r.eachPair(val, r.readDiscovery)
	case name == configFile && !isEmpty(val):
		return r.errorAt(key, "one configuration file cannot name another")
	case !ok:
		return r.skipUnknown(key)
	}
	return r.assign(name, key, val)
}

// skipUnknown passes over a key, as etcd does: installers write keys of their own
// and of other releases. It refuses what looks like a slip in a setting without
// which the member could serve the wrong data, or serve it to anyone.
func (r *fileReader) skipUnknown(key *yaml.Node) error {
	vital := []string{"client-transport-security", "peer-transport-security"}
	for _, s := range slices.Concat(r.memberSettings(), r.clusterSettings(), r.tlsSettings(), r.authSettings()) {
		vital = append(vital, s.name)
	}
	hint := suggest(key.Value, slices.AppendSeq(r.spellings(func(s string) string { return s }), maps.Keys(fileGroups)))
	if hint != "" && hint == suggest(key.Value, vital) {
		return r.errorAt(key, "unknown setting %q%s", key.Value, hint)
	}
	r.warnAt(key, "ignoring unknown setting %q%s", key.Value, hint)
	return nil
}

func (r *fileReader) readNested(title string, group map[string]string, key, val *yaml.Node) error {
	name, ok := group[strings.ToLower(key.Value)]
	switch {
	case !ok:
		if hint := suggest(key.Value, slices.Collect(maps.Keys(group))); hint != "" {
			return r.errorAt(key, "%s has no setting %q%s", title, key.Value, hint)
		}
		r.warnAt(key, "ignoring unknown setting %q of %s", key.Value, title)
		return nil
	case name == "":
		r.ignored = append(r.ignored, title+"."+key.Value)
		return nil
	}
	return r.assign(name, key, val)
}

// readDiscovery picks out the two keys that would turn the discovery service on.
func (r *fileReader) readDiscovery(key, val *yaml.Node) error {
	if key.Value == "endpoints" || key.Value == "token" {
		return r.assign("discovery-"+key.Value, key, val)
	}
	r.ignored = append(r.ignored, "discovery-config")
	return nil
}

func (r *fileReader) assign(name string, key, val *yaml.Node) error {
	text, err := flagText(r.values[name].kind, val)
	if errors.Is(err, errNanoseconds) {
		r.warnAt(key, "ignoring %s: %v", key.Value, err)
		return nil
	}
	if err != nil {
		return r.errorAt(key, "%s: %w", key.Value, err)
	}
	if text == "" {
		return nil
	}
	a := assignment{name, text, fmt.Sprintf("%s:%d: %s", r.path, key.Line, key.Value)}
	if earlier, ok := last(r.given, name); ok && earlier.text != text {
		r.warnf("%s overrides %s", a.source, earlier.source)
	}
	r.given = append(r.given, a)
	return nil
}

// flagText writes a YAML value as the flag would take it.
func flagText(k kind, n *yaml.Node) (string, error) {
	many := k == kindList || k == kindURLs
	switch {
	case isEmpty(n):
		return "", nil
	case n.Kind == yaml.ScalarNode:
		return scalarText(k, strings.TrimSpace(n.Value))
	case !many:
		return "", errors.New("want a single value; quote it if it starts with a bracket or a brace")
	}
	var items []string
	for _, item := range n.Content {
		item = dealias(item)
		switch {
		case item.Kind != yaml.ScalarNode:
			return "", errors.New("want a list of plain values")
		case isEmpty(item):
			items = append(items, "")
		default:
			items = append(items, item.Value)
		}
	}
	if n.Kind == yaml.MappingNode {
		var pairs []string
		for pair := range slices.Chunk(items, 2) {
			pairs = append(pairs, strings.Join(pair, "="))
		}
		items = pairs
	}
	return strings.Join(split(strings.Join(items, ",")), ","), nil
}

func scalarText(k kind, s string) (string, error) {
	if strings.IndexFunc(s, func(r rune) bool { return unicode.In(r, unicode.Pi, unicode.Pf) }) == 0 {
		return "", fmt.Errorf("%s has typographic quotes; use straight ones", s)
	}
	nanos, bare := parseInt(s)
	if k != kindDuration || !bare {
		return s, nil
	}
	// etcd's files count nanoseconds. Nobody means that by a small number.
	if 0 < nanos && nanos < int64(time.Millisecond) {
		return "", fmt.Errorf("%s %w; add a unit, as in %ds", s, errNanoseconds, nanos)
	}
	return time.Duration(nanos).String(), nil
}
