package manifest

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// decoder fills a Go value from a tree, by its JSON tags. Unlike the libraries'
// decoders, it goes on after a fault and knows each field's line.
type decoder struct {
	file     string
	root     reflect.Type
	lines    map[string]int
	problems []Problem
	// lenient reads another program's format: keys in any case, and any scalar, trimmed, as a string.
	lenient bool
}

func (d *decoder) fail(node *yaml.Node, path *field.Path, format string, args ...any) {
	problem := Problem{File: d.file, Line: node.Line, Cause: fmt.Sprintf(format, args...)}
	if path != nil {
		problem.Field = path.String()
	}
	d.problems = append(d.problems, problem)
}

func (d *decoder) decode(node *yaml.Node, target reflect.Value, path *field.Path) {
	node = resolve(node)
	switch {
	case len(d.problems) > maxProblems || isNull(node):
	case !strings.HasPrefix(node.ShortTag(), "!!"):
		d.fail(node, path, "YAML tags are not supported; put a value that begins with ! in quotes")
	case target.Kind() == reflect.Pointer:
		target.Set(reflect.New(target.Type().Elem()))
		d.decode(node, target.Elem(), path)
	case target.Type() == reflect.TypeFor[yaml.Node]():
		target.Set(reflect.ValueOf(*node))
	case d.lenient && target.Kind() == reflect.String && node.Kind == yaml.ScalarNode:
		target.SetString(strings.TrimSpace(node.Value))
	case isScalar(target.Type()):
		if err := setScalar(node, target); err != nil {
			d.fail(node, path, "%v", err)
		}
	case target.Kind() == reflect.Slice:
		d.decodeList(node, target, path)
	case node.Kind != yaml.MappingNode:
		d.fail(node, path, "expected a mapping, found %s; %s", describe(node), mappingAdvice(node, target.Type()))
	case target.Kind() == reflect.Map:
		d.decodeMap(node, target, path)
	default:
		d.decodeStruct(node, target, path)
	}
}

func mappingAdvice(node *yaml.Node, t reflect.Type) string {
	switch {
	case node.Kind == yaml.SequenceNode:
		return `write "key: value" lines with no "-" before them`
	case t.Kind() == reflect.Struct && t.NumField() > 0:
		return "its fields include " + strings.Join(firstFields(t), ", ")
	}
	return `write "key: value", with a space after the colon`
}

func (d *decoder) decodeList(node *yaml.Node, target reflect.Value, path *field.Path) {
	if node.Kind != yaml.SequenceNode {
		d.fail(node, path, `expected a list, found %s; begin each item with "- "`, describe(node))
		return
	}
	if len(node.Content) > maxItems {
		d.fail(node, path, "the list has over %d items; shorten it", maxItems)
		return
	}
	target.Set(reflect.MakeSlice(target.Type(), len(node.Content), len(node.Content)))
	for i, item := range node.Content {
		d.lines[dotted(path.Index(i).String())] = item.Line
		d.decode(item, target.Index(i), path.Index(i))
	}
}

func (d *decoder) decodeMap(node *yaml.Node, target reflect.Value, path *field.Path) {
	target.Set(reflect.MakeMap(target.Type()))
	for _, entry := range d.entries(node, path) {
		at := path.Key(entry.name)
		d.lines[dotted(at.String())] = entry.key.Line
		value := reflect.New(target.Type().Elem()).Elem()
		d.decode(entry.value, value, at)
		target.SetMapIndex(reflect.ValueOf(entry.name).Convert(target.Type().Key()), value)
	}
}

func (d *decoder) decodeStruct(node *yaml.Node, target reflect.Value, path *field.Path) {
	fields := fieldsOf(target.Type())
	for _, entry := range d.entries(node, path) {
		i := slices.IndexFunc(fields, func(f structField) bool { return d.fold(f.name) == d.fold(entry.name) })
		switch {
		case len(d.problems) > maxProblems:
			return
		case i < 0:
			d.fail(entry.key, path.Child(entry.name), "unknown field; %s", unknownFieldAdvice(entry.name, target.Type(), d.root, path))
		case entry.name == "status" || entry.name == "managedFields":
			// A server wrote these, perhaps a newer one, and berth uses neither.
		default:
			at := path.Child(fields[i].name)
			d.lines[dotted(at.String())] = entry.key.Line
			d.decode(entry.value, target.FieldByIndex(fields[i].index), at)
		}
	}
}

func (d *decoder) fold(key string) string {
	if d.lenient {
		return strings.ToLower(key)
	}
	return key
}

type entry struct {
	name       string
	key, value *yaml.Node
}

// entries returns a mapping's own entries, then those that it merges in with
// "<<" and does not override.
func (d *decoder) entries(node *yaml.Node, path *field.Path) (entries []entry) {
	seen := map[string]int{}
	var merged []entry
	for pair := range slices.Chunk(node.Content, 2) {
		key, value := pair[0], pair[1]
		name := resolve(key).Value
		switch first, duplicate := seen[d.fold(name)]; {
		case resolve(key).Kind != yaml.ScalarNode:
			d.fail(key, path, "a key must be text; render a {{ template }} first, or put it in quotes")
		case key.ShortTag() == "!!merge":
			merged = append(merged, d.merge(resolve(value), path)...)
		case duplicate:
			d.fail(key, path.Child(name), "duplicate key, first set on line %d; %s", first, duplicateAdvice(name, path))
		default:
			seen[d.fold(name)] = key.Line
			entries = append(entries, entry{name, key, value})
		}
	}
	for _, entry := range merged {
		if _, overridden := seen[d.fold(entry.name)]; !overridden {
			seen[d.fold(entry.name)] = entry.key.Line
			entries = append(entries, entry)
		}
	}
	return entries
}

func duplicateAdvice(name string, path *field.Path) string {
	if path == nil && (name == "apiVersion" || name == "kind") {
		return `put a line of "---" between two objects`
	}
	return "keep one"
}

func (d *decoder) merge(source *yaml.Node, path *field.Path) (entries []entry) {
	sources := []*yaml.Node{source}
	if source.Kind == yaml.SequenceNode {
		sources = source.Content
	}
	for _, source := range sources {
		if resolve(source).Kind != yaml.MappingNode {
			d.fail(source, path, "<< merges only mappings, found %s", describe(resolve(source)))
			continue
		}
		entries = append(entries, d.entries(resolve(source), path)...)
	}
	return entries
}

type structField struct {
	name  string
	index []int
	typ   reflect.Type
}

// fieldsOf lists a struct's fields as a manifest writes them, inlined ones too.
func fieldsOf(t reflect.Type) (fields []structField) {
	for f := range t.Fields() {
		name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
		switch {
		case name == "" && f.Anonymous:
			for _, inner := range fieldsOf(f.Type) {
				inner.index = slices.Concat(f.Index, inner.index)
				fields = append(fields, inner)
			}
		case f.IsExported() && name != "-":
			fields = append(fields, structField{cmp.Or(name, f.Name), f.Index, f.Type})
		}
	}
	return fields
}
