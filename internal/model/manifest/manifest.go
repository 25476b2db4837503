// Package manifest turns YAML and JSON into typed, defaulted, validated
// objects, and says where in its file each problem lies. It never opens a
// file, stores an object or acts on one.
package manifest

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"reflect"

	"go.yaml.in/yaml/v3"
)

// Set is what some manifests hold, in the order written. It may be empty.
type Set struct {
	Documents []Document
	// Notices tell the user, one line each, what was left out.
	Notices []string
}

// Parse reads the content of one file, which errors call name. Its error is an *Error.
func Parse(name string, data []byte) (*Set, error) {
	var r Reader
	r.parse(name, data)
	return r.Result()
}

// Reader gathers the objects and problems of several files. The zero value is ready.
type Reader struct {
	set      Set
	problems []Problem
	// fields counts those of all the objects so far.
	fields int
}

// exhausted reports whether a limit has been passed, so that reading stops.
func (r *Reader) exhausted() bool { return len(r.problems) > maxProblems || r.fields > maxSetFields }

// Result returns the objects of all the files, or an *Error with the problems of each.
func (r *Reader) Result() (*Set, error) {
	if err := asError(r.problems); err != nil {
		return nil, err
	}
	return &r.set, nil
}

// Read adds the objects of one file, which errors call name.
func (r *Reader) Read(name string, in io.Reader) {
	if data, err := io.ReadAll(io.LimitReader(in, maxFileBytes+1)); err != nil {
		r.Unreadable(name, err)
	} else {
		r.parse(name, data)
	}
}

// Unreadable records that a file could not be read.
func (r *Reader) Unreadable(name string, err error) {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	r.problems = append(r.problems, Problem{File: name, Cause: "cannot be read: " + err.Error()})
}

func (r *Reader) parse(name string, data []byte) {
	text, fault := decodeText(data)
	if fault != nil {
		r.problems = append(r.problems, fault.in(name))
		return
	}
	count := 0
	for part := range split(text) {
		if count++; count > maxFileDocuments {
			r.problems = append(r.problems, Problem{File: name, Line: part.line, Cause: fmt.Sprintf("the file has over %d YAML documents; split it", maxFileDocuments)})
			return
		}
		roots, fault := part.parse()
		for _, root := range roots {
			r.object(name, root, typeMeta{})
		}
		if fault != nil {
			r.problems = append(r.problems, fault.in(name))
		}
		if r.exhausted() {
			return
		}
	}
}

func (r *Reader) notice(file string, line int, text string) {
	r.set.Notices = append(r.set.Notices, printable(fmt.Sprintf("%s:%d: %s", file, line, text)))
}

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
