// Package manual_test holds the manual to the product: its reference is generated, and
// its examples, commands and links are checked.
package manual_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/cli"
	"berth.io/berth/internal/testbed"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func read(path string) string {
	return string(must(os.ReadFile(filepath.Join(testbed.Checkout(), path))))
}

// glob returns paths from the top of the checkout.
func glob(patterns ...string) (paths []string) {
	for _, pattern := range patterns {
		for _, path := range must(filepath.Glob(filepath.Join(testbed.Checkout(), pattern))) {
			paths = append(paths, must(filepath.Rel(testbed.Checkout(), path)))
		}
	}
	return paths
}

func pages() []string { return glob("README.md", "docs/*.md", "docs/*/*.md", "charts/*/README.md") }

var (
	fenced  = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")
	inline  = regexp.MustCompile("`([^`]+)`")
	link    = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading = regexp.MustCompile(`(?m)^#+ (.*)$`)
)

func prose(page string) string { return fenced.ReplaceAllString(read(page), "") }

func anchors(page string) (names []string) {
	for _, match := range heading.FindAllStringSubmatch(prose(page), -1) {
		names = append(names, strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	for _, page := range pages() {
		for _, match := range link.FindAllStringSubmatch(inline.ReplaceAllString(prose(page), "code"), -1) {
			if strings.Contains(match[1], "://") {
				continue
			}
			path, anchor, _ := strings.Cut(match[1], "#")
			target := page
			if path != "" {
				target = filepath.Join(filepath.Dir(page), path)
			}
			if glob(target) == nil || anchor != "" && !slices.Contains(anchors(target), anchor) {
				t.Errorf("%s: %s leads nowhere", page, match[1])
			}
		}
	}
}

func TestTheIndexListsEveryPage(t *testing.T) {
	index := read("docs/README.md")
	for _, page := range glob("docs/*/*.md") {
		if !strings.Contains(index, "]("+strings.TrimPrefix(page, "docs/")+")") {
			t.Errorf("docs/README.md does not list %s", page)
		}
	}
}

// commands returns the words that follow a program's name, wherever a page's code starts with it.
func commands(page, program string) (all [][]string) {
	var lines []string
	for _, match := range fenced.FindAllStringSubmatch(read(page), -1) {
		if match[1] != "yaml" && match[1] != "json" && match[1] != "go" {
			lines = append(lines, strings.Split(strings.ReplaceAll(match[2], "\\\n", ""), "\n")...)
		}
	}
	for _, match := range inline.FindAllStringSubmatch(prose(page), -1) {
		lines = append(lines, strings.Join(strings.Fields(match[1]), " "))
	}
	call := regexp.MustCompile(`^\s*(?:\$ )?(?:sudo |kubectl |\S*bin/)?` + program + ` ([^#&;|]*)`)
	for _, line := range lines {
		if match := call.FindStringSubmatch(line); match != nil {
			all = append(all, strings.Fields(match[1]))
		}
	}
	return all
}

// unknown returns the first of a command line's words that berth does not have.
func unknown(words []string) string {
	root := cli.Commands()
	root.InitDefaultCompletionCmd()
	cmd, rest, err := root.Find(words)
	if err != nil || cmd.HasSubCommands() && len(rest) > 0 && regexp.MustCompile(`^[a-z]+$`).MatchString(rest[0]) {
		return rest[0]
	}
	cmd.InitDefaultHelpFlag()
	for _, word := range rest {
		if word == "--" {
			break
		} else if !hasFlag(cmd, strings.Trim(word, "[]")) {
			return word
		}
	}
	return ""
}

// hasFlag is also true of a word that is no flag.
func hasFlag(cmd *cobra.Command, word string) bool {
	word, _, _ = strings.Cut(word, "=")
	if name, long := strings.CutPrefix(word, "--"); long {
		return cmd.Flag(name) != nil
	}
	letters, short := strings.CutPrefix(word, "-")
	return !short || !strings.ContainsFunc(letters, func(r rune) bool {
		return cmd.Flags().ShorthandLookup(string(r)) == nil && cmd.InheritedFlags().ShorthandLookup(string(r)) == nil
	})
}

func TestEveryCommandAndFlagOfTheManualExists(t *testing.T) {
	for line, want := range map[string]string{"pod": "pod", "disk erase X": "erase", "pods --all": "--all", "pods -x": "-x", "exec -it p -- ls -l": ""} {
		if got := unknown(strings.Fields(line)); got != want {
			t.Errorf("of %q, %q is unknown, want %q", line, got, want)
		}
	}
	for _, page := range pages() {
		for _, words := range commands(page, "berth") {
			if word := unknown(words); word != "" {
				t.Errorf("%s: berth %s: there is no %s", page, strings.Join(words, " "), word)
			}
		}
	}
}

func TestEveryMakeTargetOfTheManualExists(t *testing.T) {
	var rules strings.Builder
	for _, file := range glob("Makefile", "*.mk", "test/*.mk") {
		rules.WriteString("\n" + read(file))
	}
	for _, page := range pages() {
		for _, words := range commands(page, "make") {
			for _, word := range words {
				if strings.Contains(word, "=") {
					break
				} else if !regexp.MustCompile(`(?m)^([\w/.-]+ )*` + regexp.QuoteMeta(word) + `( [\w/.-]+)*:`).MatchString(rules.String()) {
					t.Errorf("%s: make has no target %s", page, word)
				}
			}
		}
	}
}
