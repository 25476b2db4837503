package environment

import "strings"

// Expand replaces each $(NAME) in text that lookup knows, and each $$ by $.
// Everything else stays as written, and a value is never expanded in turn.
// Substitution stops once the result is too long for the kernel to take as a
// variable, an argument or a path, so that it cannot fill the node's memory.
func Expand(text string, lookup func(name string) (string, bool)) string {
	var out strings.Builder
	closable := true // Once false, it keeps a run of "$(" from costing quadratic time.
	for {
		before, after, found := strings.Cut(text, "$")
		out.WriteString(before)
		if !found {
			return out.String()
		}
		if closable && strings.HasPrefix(after, "(") {
			var name, rest string
			if name, rest, closable = strings.Cut(after[1:], ")"); closable {
				value, known := lookup(name)
				if !known || out.Len() > maxString {
					value = "$(" + name + ")"
				}
				out.WriteString(value)
				text = rest
				continue
			}
		}
		out.WriteByte('$')
		text = strings.TrimPrefix(after, "$")
	}
}
