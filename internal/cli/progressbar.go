package cli

import (
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/term"

	"berth.io/berth/internal/base/units"
)

// progressBar shows how far long work has come: on a terminal in one line that is redrawn, and elsewhere in a line for each tenth.
type progressBar struct {
	out      io.Writer
	terminal bool
	// last is what was shown, at the precision that makes a new line.
	last string
}

func (a *app) newProgressBar() *progressBar {
	file, isFile := a.stderr.(*os.File)
	return &progressBar{out: a.stderr, terminal: isFile && term.IsTerminal(int(file.Fd()))}
}

// show takes a total of zero for one that is not known.
func (b *progressBar) show(text string, doneBytes, totalBytes int64) {
	const width = 20
	text, percent := printable(text), min(100, doneBytes*100/max(1, totalBytes))
	figures := ifKnown(totalBytes, fmt.Sprintf(" (%d%% of %s)", percent, units.Bytes(totalBytes)))
	if !b.terminal {
		if now := fmt.Sprint(text, percent/10); now != b.last {
			b.last = now
			fmt.Fprintln(b.out, "berth:", text+figures)
		}
		return
	}
	if b.last != text {
		b.end()
	}
	b.last = text
	filled := int(percent * width / 100)
	// A line that wraps cannot be redrawn, so wrapping is off while it is written.
	fmt.Fprintf(b.out, "\r\x1b[?7l[%-*s] %s\x1b[K\x1b[?7h", width, strings.Repeat("=", filled), text+figures)
}

// end comes before any other output.
func (b *progressBar) end() {
	if b.terminal && b.last != "" {
		fmt.Fprintln(b.out)
	}
	b.last = ""
}
