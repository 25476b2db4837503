package manual_test

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"

	"berth.io/berth/internal/cli"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/schema"
)

var update = flag.Bool("update", false, "write docs/reference/reference.md")

func TestTheReferenceIsCurrent(t *testing.T) {
	t.Setenv("BERTH_ROOT", "")
	var r reference
	r.paragraph("# Reference")
	r.paragraph("[Commands](#commands), [custom resources](#custom-resources) and [chart values](#chart-values). `make reference` writes this page\nfrom the code.")
	r.paragraph("## Commands")
	r.paragraph("Results go to standard output, and progress and logs to standard error. The exit status is 0 for done, 1 for failed and 2 for bad\ninput. `berth-scheduler` has [kube-scheduler's flags](../concepts/scheduling.md#configuration).")
	r.command(cli.Commands())
	r.paragraph("## Custom resources")
	r.paragraph("You write [Pools](#pool), [BackupPolicies](#backuppolicy), [Backups](#backup), [SnapshotPolicies](#snapshotpolicy) and\n[VolumeMoves](#volumemove). berth writes the other two.")
	for _, crd := range schema.CRDs(t) {
		r.resource(crd)
	}
	r.paragraph("## Chart values")
	r.paragraph("[values.yaml](../../charts/berth/values.yaml) has examples.")
	r.values(t)

	const page = "docs/reference/reference.md"
	want := strings.TrimSpace(r.String()) + "\n"
	if *update {
		if err := os.WriteFile(filepath.Join(testbed.Checkout(), page), []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if diff := gocmp.Diff(strings.Split(read(page), "\n"), strings.Split(want, "\n")); diff != "" {
		t.Errorf("%s is out of date; run make reference:\n%s", page, diff)
	}
}

// reference is the page, as it is written.
type reference struct{ strings.Builder }

func (r *reference) paragraph(text string) {
	if text != "" {
		r.WriteString(text + "\n\n")
	}
}

func (r *reference) table(header []string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	line := func(cells []string) string {
		text := "|"
		for _, cell := range cells {
			text += " " + strings.NewReplacer("|", `\|`, "\n", " ", "<", `\<`).Replace(cell) + " |"
		}
		return text + "\n"
	}
	r.WriteString(line(header) + strings.Repeat("|---", len(header)) + "|\n")
	for _, row := range rows {
		r.WriteString(line(row))
	}
	r.WriteString("\n")
}

func code(text string) string {
	if text == "" {
		return ""
	}
	return "`" + text + "`"
}

func (r *reference) command(cmd *cobra.Command) {
	r.paragraph("### " + cmd.CommandPath())
	if !cmd.HasSubCommands() {
		r.paragraph(code(cmd.Parent().CommandPath() + " " + cmd.Use))
	}
	r.paragraph(cmp.Or(cmd.Long, cmd.Short+"."))
	if cmd.Example != "" {
		r.paragraph("```sh" + strings.ReplaceAll("\n"+cmd.Example, "\n  ", "\n") + "\n```")
	}
	var rows [][]string
	for _, below := range cmd.Commands() {
		rows = append(rows, []string{fmt.Sprintf("[`%s`](#%s)", below.Name(), strings.ReplaceAll(below.CommandPath(), " ", "-")), below.Short})
	}
	r.table([]string{"Command", "Does"}, rows)
	rows = nil
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		value, usage := pflag.UnquoteUsage(f)
		name, initial := strings.TrimSpace("--"+f.Name+" "+value), f.DefValue
		if f.Shorthand != "" {
			name = "-" + f.Shorthand + ", " + name
		}
		if slices.Contains([]string{"false", "[]", "0", "0s", "-1"}, initial) {
			initial = ""
		}
		if cmd.PersistentFlags().Lookup(f.Name) != nil {
			usage += ". Every command takes it"
		}
		rows = append(rows, []string{code(name), code(initial), usage})
	})
	r.table([]string{"Flag", "Default", "Meaning"}, rows)
	for _, below := range cmd.Commands() {
		r.command(below)
	}
}

func (r *reference) resource(crd schema.CRD) {
	for _, version := range crd.Versions {
		root := version.Schema.OpenAPIV3Schema
		r.paragraph("### " + crd.Names.Kind)
		r.paragraph(code(crd.Group+"/"+version.Name) + ". " + root.Description)
		var rows [][]string
		required := map[string]bool{}
		for path, n := range root.Walk("") {
			for _, name := range n.Required {
				required[path+"."+name] = true
			}
			// A condition's fields are Kubernetes' own.
			own := (strings.HasPrefix(path, ".spec") || strings.HasPrefix(path, ".status")) && !strings.Contains(path, "conditions[]")
			if own && !strings.HasSuffix(path, "[]") && !strings.HasSuffix(path, ".*") && !strings.Contains(path, "nodeSelector.") {
				rows = append(rows, []string{code(path[1:]), shape(n, required[path]), n.Description})
			}
		}
		r.table([]string{"Field", "Value", "Meaning"}, rows)
	}
}

// shape says what a field takes.
func shape(n *schema.Node, required bool) string {
	parts := []string{strings.Join(n.Types(), " or ")}
	if n.Items != nil {
		item, bounds, bounded := strings.Cut(shape(n.Items, false), ", ")
		if parts[0] = "list of " + item; bounded {
			parts[0] += " (" + bounds + ")"
		}
	}
	if n.Enum != nil {
		var words []string
		for _, word := range n.Enum {
			words = append(words, code(strings.Trim(string(word), `"`)))
		}
		parts[0] = strings.Join(words, " or ")
	}
	for _, bound := range []struct {
		format string
		value  *float64
	}{{"from %s", n.Minimum}, {"up to %s", n.Maximum}, {"up to %s characters", n.MaxLength}, {"up to %s items", n.MaxItems}} {
		if bound.value != nil {
			parts = append(parts, fmt.Sprintf(bound.format, strconv.FormatFloat(*bound.value, 'f', -1, 64)))
		}
	}
	if n.Default != nil {
		parts = append(parts, "default "+code(string(n.Default)))
	} else if required {
		parts = append(parts, "required")
	}
	return strings.Join(parts, ", ")
}

// values describes each value by its comment in values.yaml, less the examples.
func (r *reference) values(t *testing.T) {
	var document yaml.Node
	if err := yaml.Unmarshal([]byte(schema.Chart(t, "values.yaml")), &document); err != nil {
		t.Fatal(err)
	}
	var rows [][]string
	var walk func(prefix string, mapping *yaml.Node)
	walk = func(prefix string, mapping *yaml.Node) {
		for pair := range slices.Chunk(mapping.Content, 2) {
			name, value := prefix+pair[0].Value, pair[1]
			meaning, _, _ := strings.Cut(strings.TrimPrefix(pair[0].HeadComment, "# "), ":\n#   ")
			if meaning = strings.TrimSuffix(strings.ReplaceAll(meaning, "\n# ", " "), "."); prefix == "" && value.Kind == yaml.MappingNode && len(value.Content) > 0 {
				walk(name+".", value)
				continue
			} else if meaning == "" {
				t.Errorf("values.yaml has no comment above %s", name)
			}
			initial := must(json.Marshal(schema.Decode[json.RawMessage](t, string(must(yaml.Marshal(value))))))
			rows = append(rows, []string{code(name), code(string(initial)), meaning})
		}
	}
	walk("", document.Content[0])
	r.table([]string{"Value", "Default", "Meaning"}, rows)
}
