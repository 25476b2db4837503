package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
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

// notify tells the user something that is not a command's result.
func (a *app) notify(text string) { fmt.Fprintln(a.stderr, "berth:", printable(text)) }

// daemonLog is for commands that run until they are stopped.
func (a *app) daemonLog() *slog.Logger {
	level := slog.LevelInfo
	if a.verbose {
		level = slog.LevelDebug
	}
	return slog.New(slog.NewTextHandler(a.stderr, &slog.HandlerOptions{Level: level}))
}

// progressLog is for a person who waits at a terminal.
func (a *app) progressLog() *slog.Logger {
	if a.verbose {
		return a.daemonLog()
	}
	return slog.New(progress{out: a.stderr})
}

// progress writes "berth: subject: message (details)".
type progress struct {
	out   io.Writer
	attrs []slog.Attr
}

func (p progress) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelInfo }
func (p progress) WithGroup(string) slog.Handler                    { return p }
func (p progress) WithAttrs(attrs []slog.Attr) slog.Handler {
	return progress{p.out, slices.Concat(p.attrs, attrs)}
}

func (p progress) Handle(_ context.Context, record slog.Record) error {
	record.AddAttrs(p.attrs...)
	line := record.Message
	for attr := range record.Attrs {
		switch attr.Key {
		case "pod", "claim":
			line = fmt.Sprintf("%s %s: %s", attr.Key, attr.Value, line)
		case "subject":
			line = fmt.Sprintf("%s: %s", attr.Value, line)
		case "error", "because":
			line += ": " + attr.Value.String()
		case "reason":
		default:
			line += " " + attr.String()
		}
	}
	_, err := fmt.Fprintln(p.out, "berth:", printable(line))
	return err
}
