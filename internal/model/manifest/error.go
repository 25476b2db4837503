package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/util/validation/field"
)

// Error is bad input: every problem found, one to a line.
type Error struct {
	Problems []Problem
}

func (e *Error) Error() string {
	var lines []string
	for _, problem := range e.Problems[:min(len(e.Problems), maxProblems)] {
		lines = append(lines, problem.String())
	}
	if len(e.Problems) > maxProblems {
		lines = append(lines, fmt.Sprintf("there are more problems than these %d", maxProblems))
	}
	return strings.Join(lines, "\n")
}

func asError(problems []Problem) error {
	if len(problems) == 0 {
		return nil
	}
	return &Error{Problems: problems}
}

// Problem is one fault of the input. It never holds a Secret's value.
type Problem struct {
	File string
	// Line counts from 1. It is 0 for a problem of the whole file.
	Line int
	// Field is a path such as spec.containers[0].image, or empty.
	Field string
	// Cause ends, after a semicolon, with the likely fix if there is one.
	Cause string
}

// String is "file:line: field: cause", without the parts that are unknown.
func (p Problem) String() string {
	place := p.File
	if p.Line > 0 {
		place += ":" + strconv.Itoa(p.Line)
	}
	parts := slices.DeleteFunc([]string{place, shorten(p.Field), p.Cause}, func(s string) bool { return s == "" })
	return printable(strings.Join(parts, ": "))
}

// fault is a problem with a file's text, before any field is known.
type fault struct {
	line  int
	cause string
}

func (f *fault) in(file string) Problem { return Problem{File: file, Line: f.line, Cause: f.cause} }

// Document is an object and the place where it was written.
type Document struct {
	Object Object
	File   string
	// Line is the object's first line.
	Line int

	// lines holds the line of each field, by its dotted path.
	lines map[string]int
}

// Locate turns errors about the object's fields into an *Error, or nil if there
// are none. A field that was not written gets its nearest parent's line.
func (d Document) Locate(errs field.ErrorList) error { return asError(d.problems(errs)) }

func (d Document) problems(errs field.ErrorList) (problems []Problem) {
	for _, err := range errs[:min(len(errs), maxProblems+1)] {
		problem := Problem{File: d.File, Line: d.lineOf(err), Field: err.Field, Cause: cause(err)}
		if !slices.Contains(problems, problem) {
			problems = append(problems, problem)
		}
	}
	slices.SortStableFunc(problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	return problems
}

func (d Document) lineOf(err *field.Error) int {
	path := dotted(err.Field)
	// Kubernetes reports a bad key, of labels for one, as a bad value of the map.
	if key, ok := err.BadValue.(string); ok && key != "" {
		path += "." + dotted(key)
	}
	for ; path != ""; path = path[:max(strings.LastIndex(path, "."), 0)] {
		if line, ok := d.lines[path]; ok {
			return line
		}
	}
	return d.Line
}

// dotted gives a[b] and a.b one spelling, since validators use both.
func dotted(path string) string {
	return strings.ReplaceAll(strings.ReplaceAll(path, "[", "."), "]", "")
}

func cause(err *field.Error) string {
	if err.Type == field.ErrorTypeForbidden && err.Detail != "" {
		return err.Detail
	}
	brief := *err
	if text, ok := err.BadValue.(string); ok {
		brief.BadValue = shorten(text)
	}
	body, _, _ := strings.Cut(brief.ErrorBody(), ", regex used for validation is")
	if strings.Count(body, "(") > strings.Count(body, ")") {
		body = strings.TrimSpace(body) + ")"
	}
	return strings.ToLower(body[:1]) + body[1:]
}

func shorten(text string) string {
	const most = 200
	if len(text) <= most {
		return text
	}
	return strings.ToValidUTF8(text[:most], "") + "..."
}

// printable keeps a file's text from moving the cursor, and shows the
// characters that an editor hides.
func printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}
