// Package check collects field errors, so that a validator reads as a list of
// rules. It knows no Kubernetes kind.
package check

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation/field"
)

// List is the errors found so far.
type List struct {
	Errs field.ErrorList
}

// Add records errors found elsewhere.
func (l *List) Add(errs ...*field.Error) { l.Errs = append(l.Errs, errs...) }

// Require records a missing field unless it is present, and returns present.
func (l *List) Require(path *field.Path, present bool, advice string) bool {
	if !present {
		l.Add(field.Required(path, advice))
	}
	return present
}

// Forbid records why the field is wrong, if it is. It never shows the value.
func (l *List) Forbid(path *field.Path, wrong bool, why string) {
	if wrong {
		l.Add(field.Forbidden(path, why))
	}
}

// Format checks text with one of Kubernetes' Is functions.
func (l *List) Format(path *field.Path, text string, is func(string) []string) {
	if faults := is(text); len(faults) > 0 {
		l.Add(field.Invalid(path, text, faults[0]))
	}
}

// Name is Format for text that is required.
func (l *List) Name(path *field.Path, text string, is func(string) []string) {
	if l.Require(path, text != "", "") {
		l.Format(path, text, is)
	}
}

// Optional is Format for text that may be empty.
func (l *List) Optional(path *field.Path, text string, is func(string) []string) {
	if text != "" {
		l.Format(path, text, is)
	}
}

// Unique records text if it is in seen already, and adds it.
func (l *List) Unique(path *field.Path, text string, seen map[string]bool) {
	if seen[text] && text != "" {
		l.Add(field.Duplicate(path, text))
	}
	seen[text] = true
}

// ExactlyOne requires one of the fields under path to be set. Names lists
// them, parted by spaces, in the order of set.
func (l *List) ExactlyOne(path *field.Path, names string, set ...bool) {
	fields := strings.Fields(names)
	first := slices.Index(set, true)
	if !l.Require(path, first >= 0, "set one of "+strings.Join(fields, ", ")) {
		return
	}
	for i := first + 1; i < len(set); i++ {
		l.Forbid(path.Child(fields[i]), set[i], "cannot be set together with "+fields[first]+"; keep one")
	}
}

// OneOf checks an enumeration, unless value is nil.
func OneOf[T ~string](l *List, path *field.Path, value *T, allowed ...T) {
	if value != nil && !slices.Contains(allowed, *value) {
		l.Add(field.NotSupported(path, string(*value), allowed))
	}
}

// Between checks an inclusive range, unless value is nil.
func Between[T int32 | int64](l *List, path *field.Path, value *T, least, most T) {
	if value != nil && (*value < least || *value > most) {
		l.Add(field.Invalid(path, *value, fmt.Sprintf("must be from %d to %d", least, most)))
	}
}

// AtLeast checks a lower bound, unless value is nil.
func AtLeast[T int32 | int64](l *List, path *field.Path, value *T, least T) {
	if value != nil && *value < least {
		l.Add(field.Invalid(path, *value, fmt.Sprintf("must be at least %d", least)))
	}
}
