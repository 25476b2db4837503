package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"
)

// choice is a flag that takes one of a few words.
type choice[T ~string] struct {
	value   *T
	allowed []T
}

func (c choice[T]) String() string { return string(*c.value) }
func (c choice[T]) Type() string   { return strings.Join(c.words(), "|") }

func (c choice[T]) Set(word string) error {
	if !slices.Contains(c.allowed, T(word)) {
		return fmt.Errorf("use one of %s", strings.Join(c.words(), ", "))
	}
	*c.value = T(word)
	return nil
}

func (c choice[T]) words() (words []string) {
	for _, word := range c.allowed {
		words = append(words, string(word))
	}
	return words
}

func choiceFlag[T ~string](cmd *cobra.Command, value *T, name, short, usage string, allowed ...T) {
	c := choice[T]{value, allowed}
	cmd.Flags().VarP(c, name, short, usage)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(c.words(), cobra.ShellCompDirectiveNoFileComp)))
}

// format is the value of -o. The zero value is a table.
type format string

const (
	formatJSON format = "json"
	formatYAML format = "yaml"
	formatWide format = "wide"
)

func outputFlag(cmd *cobra.Command) *format {
	f := new(format)
	choiceFlag(cmd, f, "output", "o", "the format, in place of a table", formatJSON, formatYAML, formatWide)
	return f
}

func (f format) isTable() bool { return f != formatJSON && f != formatYAML }

// column is one column of a table of T.
type column[T any] struct {
	title string
	cell  func(T) string
	// wide columns show only with -o wide.
	wide bool
}

// list prints items as a table, or as {"items": [...]}.
func list[T any](out io.Writer, f format, items []T, columns ...column[T]) error {
	if !f.isTable() {
		return encode(out, f, struct {
			Items []T `json:"items"`
		}{append([]T{}, items...)})
	}
	columns = slices.DeleteFunc(columns, func(c column[T]) bool { return c.wide && f != formatWide })
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	row := func(cell func(column[T]) string) {
		cells := make([]string, len(columns))
		for i, c := range columns {
			cells[i] = printable(cell(c))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	row(func(c column[T]) string { return c.title })
	for _, item := range items {
		row(func(c column[T]) string { return c.cell(item) })
	}
	return table.Flush()
}

func encode[T any](out io.Writer, f format, value T) error {
	data, err := json.MarshalIndent(value, "", "  ")
	if data = append(data, '\n'); err == nil && f == formatYAML {
		data, err = yaml.JSONToYAML(data)
	}
	if err == nil {
		_, err = out.Write(data)
	}
	return err
}

// printable keeps a cell on its line, and a disk's or container's words from
// driving the terminal.
func printable(cell string) string {
	if cell == "" {
		return "-"
	}
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, cell)
}
