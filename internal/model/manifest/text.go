package manifest

import (
	"bytes"
	"fmt"
	"iter"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
)

const byteOrderMark = "\ufeff"

// decodeText returns a file as UTF-8 with Unix line ends.
func decodeText(data []byte) (string, *fault) {
	if len(data) > maxFileBytes {
		return "", &fault{0, fmt.Sprintf("the file is over %d MiB; split it", maxFileBytes>>20)}
	}
	if wide := wideEncoding(data); wide != nil {
		// Decoding replaces what it cannot read, so only the way back shows damage.
		decoded, err := wide.NewDecoder().Bytes(data)
		if again, _ := wide.NewEncoder().Bytes(decoded); err != nil || !bytes.Equal(again, data) {
			return "", &fault{0, "the file is not text, or is damaged UTF-16; save it as UTF-8"}
		}
		data = decoded
	}
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(data))
	// DOS editors end a file with Ctrl-Z.
	text = strings.TrimSuffix(text, "\x1a")
	line := 0
	for content := range strings.Lines(text) {
		line++
		if !utf8.ValidString(content) || strings.Contains(content, "\x00") {
			return "", &fault{line, "the line is not UTF-8 text; save the file as UTF-8"}
		}
	}
	return text, nil
}

// wideEncoding detects UTF-16 and UTF-32 as YAML does: by a byte order mark, or
// by the zeros around a first character that is ASCII.
func wideEncoding(data []byte) encoding.Encoding {
	switch head := string(data[:min(len(data), 4)]); {
	case len(head) < 2:
		return nil
	case len(head) == 4 && head[:2] == "\x00\x00":
		return utf32.UTF32(utf32.BigEndian, utf32.IgnoreBOM)
	case len(head) == 4 && head[2:] == "\x00\x00":
		return utf32.UTF32(utf32.LittleEndian, utf32.IgnoreBOM)
	case head[:2] == "\xfe\xff" || head[0] == 0:
		return unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	case head[:2] == "\xff\xfe" || head[1] == 0:
		return unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	}
	return nil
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
