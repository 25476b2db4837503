package cli

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"slices"
)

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
