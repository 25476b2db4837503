package manifest

import (
	"fmt"
	"iter"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const byteOrderMark = "\ufeff"

// decodeText returns a file as UTF-8 with Unix line ends. Only a byte order mark makes it UTF-16.
func decodeText(data []byte) (string, *fault) {
	if len(data) > maxFileBytes {
		return "", &fault{0, fmt.Sprintf("the file is over %d MiB; split it", maxFileBytes>>20)}
	}
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // It marks what it cannot read, and never fails.
	text, line, sound := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(decoded)), 0, utf8.Valid(data)
	for content := range strings.Lines(text) {
		if line++; strings.ContainsRune(content, 0) || !sound && strings.ContainsRune(content, utf8.RuneError) {
			return "", &fault{line, "the line is not UTF-8 text; save the file as UTF-8"}
		}
	}
	return text, nil
}

// part is the text between two document markers. Each is parsed alone, so that
// its size is known beforehand and a fault in one hides none in the next.
type part struct {
	text string
	// line is the file's line on which text begins.
	line int
}

func split(text string) iter.Seq[part] {
	return func(yield func(part) bool) {
		start, startLine, offset, line := 0, 1, 0, 1
		for content := range strings.Lines(text) {
			if rest, ok := cutMarker(content); ok {
				if !yield(part{strings.TrimLeft(text[start:offset], byteOrderMark), startLine}) {
					return
				}
				start, startLine = offset+len(content)-len(rest), line
				if strings.TrimSpace(rest) == "" {
					start, startLine = offset+len(content), line+1
				}
			}
			offset += len(content)
			line++
		}
		yield(part{strings.TrimLeft(text[start:], byteOrderMark), startLine})
	}
}

// cutMarker returns what follows a marker that begins the line. Files joined
// with cat may have a byte order mark before it.
func cutMarker(line string) (rest string, ok bool) {
	line = strings.TrimLeft(line, byteOrderMark)
	if strings.HasPrefix(line, "%YAML 1.") {
		return "", true
	}
	if !strings.HasPrefix(line, "---") && !strings.HasPrefix(line, "...") {
		return "", false
	}
	rest = line[3:]
	return rest, rest == "" || strings.ContainsAny(rest[:1], " \t\n")
}
