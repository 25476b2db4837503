package environment_test

import (
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/kubelet/internal/environment"
)

func lookup(name string) (string, bool) {
	value, known := map[string]string{"A": "1", "REF": "$(A)", "EMPTY": ""}[name]
	return value, known
}

var expansions = map[string]string{
	"x$(A)y$(A)": "x1y1", "$(EMPTY)": "", "$(REF)": "$(A)", "$(NONE)": "$(NONE)", "$()": "$()",
	"$$(A)": "$(A)", "$$$(A)": "$1", "$$": "$", "$": "$", "$A ${A} $é": "$A ${A} $é",
	"$(A": "$(A", "$(A $$": "$(A $", "$($(A))": "$($(A))", "$(A$$)": "$(A$$)",
}

func TestExpand(t *testing.T) {
	for text, want := range expansions {
		if got := environment.Expand(text, lookup); got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}

func FuzzExpandAgreesWithItsGrammar(f *testing.F) {
	for text := range expansions {
		f.Add(text)
	}
	token := regexp.MustCompile(`\$\$|\$\([^)]*\)`)
	f.Fuzz(func(t *testing.T, text string) {
		text = text[:min(len(text), 4096)]
		want := token.ReplaceAllStringFunc(text, func(match string) string {
			if match == "$$" {
				return "$"
			}
			if value, known := lookup(match[2 : len(match)-1]); known {
				return value
			}
			return match
		})
		if got := environment.Expand(text, lookup); got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	})
}

func TestCommandStopsGrowingPastWhatTheKernelRuns(t *testing.T) {
	variables := environment.Literal(&corev1.Container{Env: []corev1.EnvVar{{Name: "A", Value: strings.Repeat("x", 100<<10)}}})
	words := variables.Expand(strings.Fields(strings.Repeat("$(A)$(A)$(A) ", 100)))
	if !strings.HasSuffix(words[0], "x$(A)") || words[99] != "$(A)$(A)$(A)" {
		t.Errorf("the first word has %d bytes, and the last %d", len(words[0]), len(words[99]))
	}
}
