// Package manifest turns YAML and JSON into typed, defaulted, validated
// objects, and says where in its file each problem lies. It never stores an
// object or acts on one.
package manifest

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Set is what some manifests hold, in the order written. It may be empty.
type Set struct {
	Documents []Document
	// Notices tell the user, one line each, what was left out.
	Notices []string
}

// Read reads files, directories and, for "-", stdin. Of a directory it reads
// the .yaml, .yml and .json files that are not hidden, and no subdirectory.
// Its error is an *Error, with the problems of every file.
func Read(paths []string, stdin io.Reader) (*Set, error) {
	var r reader
	for _, path := range paths {
		if path == "-" {
			r.stream("stdin", stdin)
		} else if info, err := os.Stat(path); err == nil && info.IsDir() {
			r.directory(path)
		} else {
			r.file(path)
		}
	}
	return r.result()
}

// Parse is Read for the content of one file, which errors call name.
func Parse(name string, data []byte) (*Set, error) {
	var r reader
	r.parse(name, data)
	return r.result()
}

// reader gathers the objects and problems of several files.
type reader struct {
	set      Set
	problems []Problem
	// fields counts those of all the objects so far.
	fields int
}

// exhausted reports whether a limit has been passed, so that reading stops.
func (r *reader) exhausted() bool { return len(r.problems) > maxProblems || r.fields > maxSetFields }

func (r *reader) result() (*Set, error) {
	if err := asError(r.problems); err != nil {
		return nil, err
	}
	return &r.set, nil
}

func (r *reader) directory(dir string) {
	files, err := Files(dir)
	if err != nil {
		r.unreadable(dir, err)
	}
	for _, path := range files {
		r.file(path)
	}
}

// Files returns the paths that Read reads for a directory.
func Files(dir string) (paths []string, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		name, path := entry.Name(), filepath.Join(dir, entry.Name())
		if strings.HasPrefix(name, ".") || !slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(name))) {
			continue
		}
		if info, err := os.Stat(path); err != nil || info.Mode().IsRegular() {
			paths = append(paths, path)
		}
	}
	return paths, err
}

func (r *reader) file(path string) {
	file, err := os.Open(path)
	if err != nil {
		r.unreadable(path, err)
		return
	}
	defer file.Close()
	r.stream(path, file)
}

func (r *reader) stream(name string, in io.Reader) {
	if in == nil {
		r.unreadable(name, fs.ErrClosed)
		return
	}
	data, err := io.ReadAll(io.LimitReader(in, maxFileBytes+1))
	if err != nil {
		r.unreadable(name, err)
		return
	}
	r.parse(name, data)
}

func (r *reader) unreadable(name string, err error) {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	r.problems = append(r.problems, Problem{File: name, Cause: "cannot be read: " + err.Error()})
}

func (r *reader) parse(name string, data []byte) {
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

func (r *reader) notice(file string, line int, text string) {
	r.set.Notices = append(r.set.Notices, printable(fmt.Sprintf("%s:%d: %s", file, line, text)))
}
