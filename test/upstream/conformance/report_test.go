package conformance

import (
	"slices"
	"testing"

	"github.com/onsi/ginkgo/v2/types"
)

func TestEveryTestThatDidNotPassIsCountedWithItsReason(t *testing.T) {
	known := []exception{{"known", failed, "By design"}, {"cgroup", notRunnable, "No cgroup"}}
	var results []result
	var surprises []string
	for _, c := range []struct {
		name    string
		state   types.SpecState
		message string
	}{
		{"good", types.SpecStatePassed, ""},
		{"known", types.SpecStateFailed, "boom"},
		{"known, and mended", types.SpecStatePassed, ""},
		{"new", types.SpecStateTimedout, "a|b\nmore"},
		{"cgroup", types.SpecStateSkipped, ""},
		{"skips itself", types.SpecStateSkipped, "Needs SSH"},
		{"out of focus", types.SpecStateSkipped, ""},
	} {
		spec := types.SpecReport{
			LeafNodeText: c.name, LeafNodeLabels: []string{"Conformance"}, LeafNodeLocation: types.CodeLocation{FileName: "/e2e/node/pods.go"},
			State: c.state, Failure: types.Failure{Message: c.message},
		}
		if r, counted := judge(spec, known); counted {
			results = append(results, r)
			if r.surprise {
				surprises = append(surprises, r.name)
			}
		}
	}
	if want := []string{"known, and mended", "new", "skips itself"}; !slices.Equal(surprises, want) {
		t.Errorf("the surprises are %q, want %q", surprises, want)
	}
	const want = "| Tests in | Passed | Failed | Not runnable | Conformance tests passed |\n|---|---|---|---|---|\n" +
		"| `node/pods` | 2 | 2 | 2 | 2 of 6 |\n| **All** | 2 | 2 | 2 | 2 of 6 |\n\n" +
		"| Tests | Result | In | Why |\n|---|---|---|---|\n" +
		"| 1 | failed | `node/pods` | By design |\n| 1 | failed | `node/pods` | a\\|b |\n" +
		"| 1 | not runnable | `node/pods` | Needs SSH |\n| 1 | not runnable | `node/pods` | No cgroup |\n"
	if got := tables(results); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestEveryExceptionSaysWhy(t *testing.T) {
	for _, e := range exceptions(false) {
		if e.text == "" || e.reason == "" || e.verdict == passed {
			t.Errorf("%+v excuses nothing, or everything", e)
		}
	}
}
