package compat_test

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// surface holds the facts about each of a set of names. A fact that begins with
// "must" is a demand on users, and any other is a promise to them.
type surface map[string][]string

func (s surface) add(name, format string, args ...any) {
	if fact := strings.Join(strings.Fields(fmt.Sprintf(format, args...)), " "); !slices.Contains(s[name], fact) {
		s[name] = append(s[name], fact)
	}
}

func isDemand(fact string) bool { return strings.HasPrefix(fact, "must ") }

// breaks lists the promises that next has dropped, and its new demands on old names.
func (s surface) breaks(next surface) (breaks []string) {
	for _, name := range slices.Sorted(maps.Keys(s)) {
		if next[name] == nil {
			breaks = append(breaks, name+" is gone")
			continue
		}
		for _, fact := range s[name] {
			if !isDemand(fact) && !slices.Contains(next[name], fact) && !waived(fact, next[name]) {
				breaks = append(breaks, fmt.Sprintf("%s no longer %s", name, fact))
			}
		}
		for _, fact := range next[name] {
			if isDemand(fact) && !slices.ContainsFunc(s[name], func(old string) bool { return implies(old, fact) }) {
				breaks = append(breaks, fmt.Sprintf("%s now %s", name, fact))
			}
		}
	}
	return breaks
}

// listed is the demand that comes with facts of the form "takes VALUE".
const listed = "must be one of the values that it takes"

// waived reports whether a value is still taken, because any is.
func waived(fact string, now []string) bool {
	return strings.HasPrefix(fact, "takes ") && !slices.Contains(now, listed)
}

// implies reports whether whoever met the old demand meets the next.
func implies(old, next string) bool {
	for word, sign := range map[string]float64{" at most ": 1, " at least ": -1} {
		oldWhat, oldBound, bounded := strings.Cut(old, word)
		if what, bound, also := strings.Cut(next, word); bounded && also && what == oldWhat {
			return sign*must(strconv.ParseFloat(bound, 64)) >= sign*must(strconv.ParseFloat(oldBound, 64))
		}
	}
	return old == next
}

func (s surface) String() string {
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(s)) {
		for _, fact := range slices.Sorted(slices.Values(s[name])) {
			fmt.Fprintf(&text, "%s\t%s\n", name, fact)
		}
	}
	return text.String()
}

func parseSurface(text string) surface {
	s := surface{}
	for line := range strings.Lines(text) {
		name, fact, _ := strings.Cut(line, "\t")
		s.add(name, "%s", fact)
	}
	return s
}

// hold compares a surface with its baseline.
func hold(t *testing.T, baseline string, now surface) {
	t.Helper()
	path := filepath.Join("testdata", baseline+".txt")
	if *update {
		check(t, os.WriteFile(path, []byte(now.String()), 0o644))
		return
	}
	promised := parseSurface(string(must(os.ReadFile(path))))
	if len(promised) == 0 {
		t.Fatalf("%s is empty", path)
	}
	if breaks := promised.unexcused(changelog()).breaks(now); len(breaks) > 0 {
		t.Errorf("this breaks what %s records:\n  %s\n"+
			"If users gain by it, give the name in backticks in an upgrade step of CHANGELOG.md. If no release has had it, run make baselines.",
			path, strings.Join(breaks, "\n  "))
	}
}

// edit is a change of a source text, and a part of the break that it makes, if any.
type edit struct{ old, next, breaks string }

func judge(t *testing.T, source string, describe func(string) surface, edits []edit) {
	t.Helper()
	before := parseSurface(describe(source).String())
	for _, e := range edits {
		if !strings.Contains(source, e.old) {
			t.Fatalf("the source lacks %q", e.old)
		}
		wantBreak(t, e.old+" to "+e.next, before, describe(strings.Replace(source, e.old, e.next, 1)), e.breaks)
	}
}

func wantBreak(t *testing.T, change string, before, after surface, want string) {
	t.Helper()
	if got := strings.Join(before.breaks(after), "\n"); !strings.Contains(got, want) || (got == "") != (want == "") {
		t.Errorf("%s: the breaks are %q, want %q", change, got, want)
	}
}
