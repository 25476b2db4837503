package compat_test

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/testbed"
)

// upgradeSteps returns the text under the first heading "Upgrading" of a changelog,
// if that belongs to its first release. Earlier releases' steps excuse nothing new.
func upgradeSteps(changelog string) string {
	_, release, _ := strings.Cut(changelog, "\n## ")
	release, _, _ = strings.Cut(release, "\n## ")
	_, steps, _ := strings.Cut(release, "\n### Upgrading")
	steps, _, _ = strings.Cut(steps, "\n### ")
	return steps
}

// unexcused returns the part of a surface whose names the upgrade steps do not give
// in backticks. A chart value goes by the name that helm's --set takes.
func (s surface) unexcused(changelog string) surface {
	steps, rest := upgradeSteps(changelog), maps.Clone(s)
	maps.DeleteFunc(rest, func(name string, _ []string) bool {
		return strings.Contains(steps, "`"+strings.TrimPrefix(name, "values.")+"`")
	})
	return rest
}

func changelog() string {
	return string(must(os.ReadFile(filepath.Join(testbed.Checkout(), "CHANGELOG.md"))))
}

func TestOnlyAnUpgradeStepOfTheNewestReleaseExcusesABreak(t *testing.T) {
	before := parseSurface("values.a.b\tdefaults to true\nberth run --c\tis inherited\n")
	after := parseSurface("values.a.b\tdefaults to false\n")
	const both = "berth run --c is gone\nvalues.a.b no longer defaults to true"
	for log, want := range map[string]string{
		"### Upgrading from 1\nSet `a.b`, and drop `berth run --c`.": "",
		"### Upgrading from 1\nSet `a.b`.":                           "berth run --c is gone",
		"### Upgrading from 1\nSet a.b, `a.b.c` or `b`.":             both,
		"### Upgrading from 1\nNothing.\n### Fixed\n`a.b`":           both,
		"### Fixed\n\n## 1\n### Upgrading from 0\nSet `a.b`.":        both,
	} {
		if got := strings.Join(before.unexcused("# Changelog\n\n## 2\n"+log).breaks(after), "\n"); got != want {
			t.Errorf("with %q the breaks are %q, want %q", log, got, want)
		}
	}
}
