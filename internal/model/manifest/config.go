package manifest

import (
	"reflect"

	"go.yaml.in/yaml/v3"
)

// DecodeConfig fills a struct, by its JSON tags, from a file that holds one document and no
// Kubernetes object. Keys may be in any case, and a field of type yaml.Node gets the value as it was
// written. Its error is an *Error. The Document has no Object, and locates the caller's own errors.
func DecodeConfig(name string, data []byte, target any) (Document, error) {
	root, fault := onlyDocument(data)
	if fault != nil {
		return Document{}, asError([]Problem{fault.in(name)})
	}
	d := &decoder{file: name, root: reflect.TypeOf(target), lines: map[string]int{}, lenient: true}
	d.decode(root, reflect.ValueOf(target).Elem(), nil)
	return Document{File: name, Line: root.Line, lines: d.lines}, asError(d.problems)
}

func onlyDocument(data []byte) (only *yaml.Node, _ *fault) {
	text, failure := decodeText(data)
	if failure != nil {
		return nil, failure
	}
	for part := range split(text) {
		roots, failure := part.parse()
		if failure != nil {
			return nil, failure
		}
		for _, root := range roots {
			if isNull(root) {
				continue
			} else if only != nil {
				return nil, &fault{root.Line, "a second document is not allowed"}
			}
			only = root
		}
	}
	if only == nil {
		return nil, &fault{0, "is empty"} // This is also how a file looks halfway through a save.
	}
	return only, nil
}
