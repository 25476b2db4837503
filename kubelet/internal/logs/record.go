package logs

import (
	"bytes"
	"time"
)

// record is one line of a log file: "TIME STREAM TAGS TEXT\n".
type record struct {
	time   time.Time
	stderr bool
	// partial means that the stream's next record continues the container's line.
	partial bool
	// text ends in a newline unless the record is partial.
	text []byte
}

// parse reads a line, with its newline. The record's text is part of line.
func parse(line []byte) (r record, ok bool) {
	space := []byte{' '}
	stamp, rest, _ := bytes.Cut(line, space)
	stream, rest, _ := bytes.Cut(rest, space)
	tags, text, _ := bytes.Cut(rest, space)
	if !bytes.HasSuffix(text, []byte{'\n'}) || r.time.UnmarshalText(stamp) != nil {
		return record{}, false
	}
	if r.stderr = string(stream) == "stderr"; !r.stderr && string(stream) != "stdout" {
		return record{}, false
	}
	first, _, _ := bytes.Cut(tags, []byte{':'})
	if r.partial = string(first) == "P"; r.partial {
		text = text[:len(text)-1]
	}
	r.text = text
	return r, true
}
