package generic

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// maxValues bounds what aliases may expand to.
const maxValues = 200_000

// reader walks one document, and keeps its first fault. After one, every value is unset.
type reader struct {
	origin string
	// flag is set for the value of --device.
	flag   bool
	values int
	err    error
}

// value is one field of a document.
type value struct {
	*reader
	node  *yaml.Node
	field string
}

func (v value) failf(format string, args ...any) {
	if v.err != nil {
		return
	}
	where := v.origin
	if !v.flag {
		where += fmt.Sprintf(":%d", v.node.Line)
	}
	if v.field != "" {
		where += ": " + v.field
	}
	v.err = fmt.Errorf("%s: %s", where, fmt.Sprintf(format, args...))
}

func (v value) child(node *yaml.Node, field string) value {
	if v.values++; v.values > maxValues {
		v.failf("the document expands to more than %d values", maxValues)
	}
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	return value{v.reader, node, strings.TrimPrefix(v.field+field, ".")}
}

// is reports whether the value is set, and fails if it is of another kind.
func (v value) is(kind yaml.Kind, want string) bool {
	if v.err != nil || v.node.ShortTag() == "!!null" {
		return false
	}
	if v.node.Kind != kind {
		v.failf("must be %s", want)
	}
	return v.err == nil
}

// fields maps the keys of a mapping to what reads each one's value.
type fields map[string]func(value)

// mapping reads the keys that are present. Like generic-device-plugin, it ignores their case.
func (v value) mapping(known fields) { v.merge(known, map[string]bool{}, 0) }

func (v value) merge(known fields, seen map[string]bool, depth int) {
	const maxDepth = 16
	if depth > maxDepth {
		v.failf("merges (<<) nest more than %d deep", maxDepth)
	}
	if !v.is(yaml.MappingNode, "a mapping") {
		return
	}
	names, own := slices.Sorted(maps.Keys(known)), map[string]bool{}
	var merged []value
	for pair := range slices.Chunk(v.node.Content, 2) {
		key := v.child(pair[0], "."+pair[0].Value)
		i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, key.node.Value) })
		switch {
		case key.node.ShortTag() == "!!merge" && pair[1].Kind == yaml.SequenceNode:
			v.child(pair[1], "").list(func(item value) { merged = append(merged, item) })
		case key.node.ShortTag() == "!!merge":
			merged = append(merged, v.child(pair[1], ""))
		case i < 0:
			key.failf("unknown field; the fields here are %s", strings.Join(names, ", "))
		case own[names[i]]:
			key.failf("is set twice")
		default:
			if own[names[i]] = true; !seen[names[i]] {
				seen[names[i]] = true
				known[names[i]](v.child(pair[1], "."+names[i]))
			}
		}
	}
	for _, other := range merged {
		other.merge(known, seen, depth+1)
	}
}

func (v value) list(read func(value)) {
	if v.is(yaml.SequenceNode, "a list") {
		for i, item := range v.node.Content {
			read(v.child(item, fmt.Sprintf("[%d]", i)))
		}
	}
}

func (v value) text() string {
	if !v.is(yaml.ScalarNode, "a string") {
		return ""
	}
	return strings.TrimSpace(v.node.Value)
}

func (v value) boolean() (b bool) {
	if v.is(yaml.ScalarNode, "true or false") && v.node.Decode(&b) != nil {
		v.failf("must be true or false, not %q", v.node.Value)
	}
	return b
}

// count reads a number of devices, where 0 means 1.
func (v value) count() int {
	var n int
	if v.is(yaml.ScalarNode, "a number") && (v.node.ShortTag() != "!!int" || v.node.Decode(&n) != nil || n < 0 || n > maxDevices) {
		v.failf("must be a whole number from 1 to %d, not %q", maxDevices, v.node.Value)
	}
	return max(n, 1)
}
