package manifest

import (
	"cmp"
	"fmt"
	"reflect"
	"strings"

	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

type typeMeta struct{ apiVersion, kind string }

// object reads one document or list item. The items of a typed list, such as
// a PodList, may leave their type implied.
func (r *Reader) object(file string, node *yaml.Node, implied typeMeta) {
	node = resolve(node)
	if isNull(node) || r.exhausted() {
		return
	}
	d := &decoder{file: file, lines: map[string]int{}}
	defer func() { r.problems = append(r.problems, d.problems...) }()
	if node.Kind != yaml.MappingNode {
		d.fail(node, nil, "expected an object with apiVersion and kind, found %s; several objects go in a List, or between lines of ---", describe(node))
		return
	}
	kindNode, versionNode := child(node, "kind"), child(node, "apiVersion")
	meta := typeMeta{cmp.Or(versionNode.Value, implied.apiVersion), cmp.Or(kindNode.Value, implied.kind)}
	itemKind, isList := strings.CutSuffix(meta.kind, "List")
	k, isRead := kindNamed(meta.kind)
	_, itemsAreRead := kindNamed(itemKind)
	switch {
	case meta.kind == "":
		d.missingKind(node)
	case isList && (itemKind == "" || itemsAreRead || onlyClustersNeed(itemKind)):
		for _, item := range d.items(node) {
			r.object(file, item, typeMeta{meta.apiVersion, itemKind})
		}
	case onlyClustersNeed(meta.kind):
		// A missing "---" would otherwise hide the next object in this one.
		d.entries(node, nil)
		r.notice(file, node.Line, skipped(meta.kind, child(child(node, "metadata"), "name").Value))
	case !isRead:
		d.fail(kindNode, field.NewPath("kind"), "%s", unreadKind(meta.kind))
	case meta.apiVersion != k.apiVersion:
		d.fail(versionNode, field.NewPath("apiVersion"), "a %s needs apiVersion %s, found %q", k.name, k.apiVersion, shorten(meta.apiVersion))
	default:
		r.add(d, node, k)
	}
}

// child returns a mapping's value for name, or an empty node on its first line.
func child(node *yaml.Node, name string) *yaml.Node {
	if node.Kind == yaml.MappingNode {
		for _, entry := range new(decoder).entries(node, nil) {
			if entry.name == name {
				return resolve(entry.value)
			}
		}
	}
	return &yaml.Node{Line: node.Line}
}

func (d *decoder) missingKind(node *yaml.Node) {
	for _, entry := range d.entries(node, nil) {
		if advice := didYouMean(entry.name, []string{"kind"}, ""); advice != "" && entry.name != "kind" {
			d.fail(entry.key, field.NewPath(entry.name), "unknown field; %s", advice)
			return
		}
	}
	d.fail(node, field.NewPath("kind"), "required value; a manifest begins with apiVersion and kind, such as v1 and Pod")
}

func (d *decoder) items(list *yaml.Node) (items []*yaml.Node) {
	for _, entry := range d.entries(list, nil) {
		switch value := resolve(entry.value); {
		case entry.name == "apiVersion" || entry.name == "kind" || entry.name == "metadata":
		case entry.name != "items":
			d.fail(entry.key, field.NewPath(entry.name), "unknown field; %s", didYouMean(entry.name, []string{"items"}, "a List holds its objects under items"))
		case value.Kind == yaml.SequenceNode:
			items = value.Content
		case !isNull(value):
			d.fail(value, field.NewPath("items"), `expected a list, found %s; begin each item with "- "`, describe(value))
		}
	}
	return items
}

func skipped(kind, name string) string {
	reason := "only a cluster needs it"
	if kind == "NetworkPolicy" {
		reason = "berth does not filter traffic, so the policy is not enforced"
	}
	return fmt.Sprintf("skipped %s %q: %s", kind, shorten(name), reason)
}

// add decodes, defaults and validates an object, and adds it to the set.
func (r *Reader) add(d *decoder, node *yaml.Node, k kind) {
	object, _ := New(k.name)
	gvk := object.GetObjectKind().GroupVersionKind()
	d.root = reflect.TypeOf(object)
	d.decode(node, reflect.ValueOf(object).Elem(), nil)
	if r.fields += len(d.lines); r.fields > maxSetFields {
		d.fail(node, nil, "the manifests have over %d fields in all; apply them in parts", maxSetFields)
	}
	if len(d.problems) > 0 {
		// Validation would only report the same mistakes again, as missing fields.
		return
	}
	object.GetObjectKind().SetGroupVersionKind(gvk)
	if k.namespaced {
		object.SetNamespace(cmp.Or(object.GetNamespace(), metav1.NamespaceDefault))
	} else {
		object.SetNamespace("")
	}
	document := Document{Object: object, File: d.file, Line: node.Line, lines: d.lines}
	for _, notice := range forgetCluster(object) {
		r.notice(d.file, node.Line, KeyOf(object).String()+": "+notice)
	}
	locateStringData(d.lines)
	setDefaults(object)
	d.problems = document.problems(validate(object))
	r.set.Documents = append(r.set.Documents, document)
}

// locateStringData lets an error about a Secret's data find a key that was
// written under stringData, and folded in.
func locateStringData(lines map[string]int) {
	for path, line := range lines {
		if key, ok := strings.CutPrefix(path, "stringData"); ok {
			lines["data"+key] = line
		}
	}
}
