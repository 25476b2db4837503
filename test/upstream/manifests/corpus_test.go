// Package manifests_test holds berth's verdicts and defaults equal to a real
// kube-apiserver's.
package manifests_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// sample is a line "verdict name | text" of a file in testdata. Its manifest is
// the last "template" line before it, with the text in place of the "@".
//
// The verdict is valid or invalid for both berth and Kubernetes, or refused by
// berth alone. A text "before => after" is an update, which both allow or deny.
type sample struct {
	verdict, name    string
	manifest, update []byte
}

func samples(t *testing.T) (all []sample) {
	t.Helper()
	files, err := filepath.Glob("testdata/*.txt")
	must(t, err)
	for _, file := range files {
		data, err := os.ReadFile(file)
		must(t, err)
		var template string
		fill := func(text string) []byte { return []byte(strings.Replace(template, "@", strings.TrimSpace(text), 1)) }
		for line := range strings.Lines(string(data)) {
			switch verdict, rest, _ := strings.Cut(strings.TrimSpace(line), " "); verdict {
			case "":
			case "template":
				template = rest
			default:
				name, text, _ := strings.Cut(rest, "|")
				before, after, _ := strings.Cut(text, "=>")
				all = append(all, sample{verdict, filepath.Base(file) + "/" + strings.TrimSpace(name), fill(before), fill(after)})
			}
		}
	}
	return all
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
