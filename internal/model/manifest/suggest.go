package manifest

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// didYouMean suggests the candidate that word most likely misspells, or else
// returns the other advice.
func didYouMean(word string, candidates []string, otherwise string) string {
	// No name is longer, and comparing takes the square of the length.
	if len(word) > content.DNS1123SubdomainMaxLength {
		return otherwise
	}
	best, least := "", min(len(word)/4+1, 3)+1
	for _, candidate := range candidates {
		if max(len(word)-len(candidate), len(candidate)-len(word)) >= least {
			continue
		}
		if d := distance(strings.ToLower(word), strings.ToLower(candidate)); d < least {
			best, least = candidate, d
		}
	}
	if best == "" {
		return otherwise
	}
	return fmt.Sprintf("did you mean %q?", best)
}

// distance counts the insertions, deletions, changes and swaps that turn a into b.
func distance(a, b string) int {
	rows := make([][]int, len(a)+1)
	for i := range rows {
		rows[i] = make([]int, len(b)+1)
		for j := range rows[i] {
			switch {
			case i == 0 || j == 0:
				rows[i][j] = i + j
			case a[i-1] == b[j-1]:
				rows[i][j] = rows[i-1][j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				rows[i][j] = 1 + min(rows[i-1][j], rows[i][j-1], rows[i-2][j-2])
			default:
				rows[i][j] = 1 + min(rows[i-1][j], rows[i][j-1], rows[i-1][j-1])
			}
		}
	}
	return rows[len(a)][len(b)]
}

// unknownFieldAdvice guesses what was meant by a name that parent, which lies
// at path in an object of type root, does not have.
func unknownFieldAdvice(name string, parent, root reflect.Type, path *field.Path) string {
	names := fieldNames(parent)
	advice := "remove it"
	if len(names) > 0 {
		advice += ", or use one such as " + strings.Join(firstFields(parent), ", ")
	}
	if home, ok := homeOf(name, root, path); ok {
		advice = "check its indentation: it belongs " + home
	}
	return didYouMean(name, names, advice)
}

// homeOf finds the place nearest to path, within two levels, that has a field
// of that name.
func homeOf(name string, root reflect.Type, path *field.Path) (string, bool) {
	var here []string
	if path != nil {
		here = slices.DeleteFunc(strings.Split(dotted(path.String()), "."), func(s string) bool { return strings.Trim(s, "0123456789") == "" })
	}
	var best []string
	least := 3
	var search func(t reflect.Type, at []string, shared int)
	search = func(t reflect.Type, at []string, shared int) {
		for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
			t = t.Elem()
		}
		if t.Kind() != reflect.Struct || isScalar(t) || len(at)-shared > 2 {
			return
		}
		steps := len(at) + len(here) - 2*shared
		for _, f := range fieldsOf(t) {
			// Of containers and initContainers, the first is the likelier.
			if f.name == name && (steps < least || steps == least && least < 3 && slices.Contains(at, "containers")) {
				best, least = at, steps
			}
			if shared == len(at) && shared < len(here) && here[shared] == f.name {
				search(f.typ, here[:shared+1], shared+1)
			} else if f.name != "status" {
				search(f.typ, slices.Concat(at, []string{f.name}), shared)
			}
		}
	}
	search(root, nil, 0)
	if len(best) == 0 {
		return "at the top level", least < 3
	}
	return "under " + strings.Join(best, "."), true
}

func fieldNames(t reflect.Type) (names []string) {
	for _, f := range fieldsOf(t) {
		names = append(names, f.name)
	}
	return names
}

func firstFields(t reflect.Type) []string {
	names := fieldNames(t)
	return names[:min(len(names), 5)]
}
