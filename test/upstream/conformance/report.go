// Package conformance runs Kubernetes' NodeConformance tests against berth nodes,
// and tabulates the results. The run itself needs the build tag conformance.
package conformance

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/onsi/ginkgo/v2/types"
)

type verdict int

const (
	passed verdict = iota
	failed
	notRunnable
)

func (v verdict) String() string { return [...]string{"passed", "failed", "not runnable"}[v] }

// result is what became of one of Kubernetes' tests.
type result struct {
	name, file string
	// conformance says that it is a Conformance test too.
	conformance bool
	verdict     verdict
	reason      string
	// surprise says that exceptions foretold another verdict.
	surprise bool
}

// judge returns false for a test that the run left out, unless an exception did that.
func judge(spec types.SpecReport, exceptions []exception) (result, bool) {
	dir, file := path.Split(spec.LeafNodeLocation.FileName)
	r := result{
		name: spec.FullText(), file: path.Join(path.Base(dir), strings.TrimSuffix(file, ".go")),
		conformance: slices.Contains(spec.Labels(), "Conformance"),
	}
	var expected exception
	if i := slices.IndexFunc(exceptions, func(e exception) bool { return strings.Contains(r.name, e.text) }); i >= 0 {
		expected = exceptions[i]
	}
	switch {
	case spec.State == types.SpecStatePassed:
	case spec.State != types.SpecStateSkipped:
		r.verdict = failed
	case expected.verdict == notRunnable || spec.Failure.Message != "":
		r.verdict = notRunnable
	default:
		return r, false
	}
	r.reason, r.surprise = expected.reason, r.verdict != expected.verdict
	if r.surprise {
		message, _, _ := strings.Cut(spec.Failure.Message, "\n")
		r.reason = cmp.Or(message, "It is listed as an exception")
	}
	return r, true
}

// tally counts results by verdict.
type tally struct{ all, conformance [3]int }

func (t tally) with(r result) tally {
	t.all[r.verdict]++
	if r.conformance {
		t.conformance[r.verdict]++
	}
	return t
}

func (t tally) row(name string) string {
	return fmt.Sprintf("| %s | %d | %d | %d | %d of %d |\n", name, t.all[passed], t.all[failed], t.all[notRunnable],
		t.conformance[passed], t.conformance[passed]+t.conformance[failed]+t.conformance[notRunnable])
}

// tables returns, in Markdown, the counts by source file and then by reason.
func tables(results []result) string {
	var total tally
	files, reasons := map[string]tally{}, map[string]int{}
	for _, r := range results {
		total, files[r.file] = total.with(r), files[r.file].with(r)
		if r.verdict != passed {
			reasons[fmt.Sprintf("%s | `%s` | %s", r.verdict, r.file, strings.ReplaceAll(r.reason, "|", `\|`))]++
		}
	}
	var text strings.Builder
	text.WriteString("| Tests in | Passed | Failed | Not runnable | Conformance tests passed |\n|---|---|---|---|---|\n")
	for _, file := range slices.Sorted(maps.Keys(files)) {
		text.WriteString(files[file].row("`" + file + "`"))
	}
	text.WriteString(total.row("**All**"))
	text.WriteString("\n| Tests | Result | In | Why |\n|---|---|---|---|\n")
	for _, reason := range slices.Sorted(maps.Keys(reasons)) {
		fmt.Fprintf(&text, "| %d | %s |\n", reasons[reason], reason)
	}
	return text.String()
}
