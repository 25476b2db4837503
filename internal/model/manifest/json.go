package manifest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"
)

// parseJSON reads a stream of JSON values as the trees that YAML would give.
// The YAML parser cannot: it lacks some of JSON's escapes, and its streams.
func (p part) parseJSON() (roots []*yaml.Node, _ *fault) {
	values := json.NewDecoder(strings.NewReader(p.text))
	tree := jsonTree{part: p, tokens: json.NewDecoder(strings.NewReader(p.text))}
	tree.tokens.UseNumber()
	for {
		var value json.RawMessage
		if err := values.Decode(&value); errors.Is(err, io.EOF) {
			return roots, nil
		} else if err != nil {
			return roots, tree.syntaxFault(err)
		}
		if len(value) > maxDocumentBytes {
			return roots, tooLarge(tree.lineAt(int(values.InputOffset()) - len(value)))
		}
		tree.values = 0
		root, fault := tree.node(1)
		if fault != nil {
			return roots, fault
		}
		roots = append(roots, root)
	}
}

type jsonTree struct {
	part
	tokens *json.Decoder
	// counted is the offset up to which newlines have been added to line.
	counted int
	// values counts the nodes of the present document.
	values int
}

// lineAt must be given offsets that never decrease.
func (t *jsonTree) lineAt(offset int) int {
	offset = min(max(offset, t.counted), len(t.text))
	t.line += strings.Count(t.text[t.counted:offset], "\n")
	t.counted = offset
	return t.line
}

func (t *jsonTree) syntaxFault(err error) *fault {
	// A stream's errors count offsets loosely, so the value is checked alone.
	start := int(t.tokens.InputOffset())
	syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal([]byte(t.text[start:]), new(json.RawMessage)))
	if !ok {
		return &fault{t.lineAt(start), "not valid JSON: " + err.Error()}
	}
	line := t.lineAt(start + int(syntax.Offset) - 1)
	if strings.Contains(syntax.Error(), "exceeded max depth") {
		return tooDeep(line)
	}
	return &fault{line, "not valid JSON: " + syntax.Error() + "; check the commas, quotes and brackets"}
}

func (t *jsonTree) node(depth int) (*yaml.Node, *fault) {
	token, err := t.tokens.Token()
	node := &yaml.Node{Kind: yaml.ScalarNode, Line: t.lineAt(int(t.tokens.InputOffset()))}
	if err != nil {
		return nil, &fault{node.Line, "not valid JSON: " + err.Error()}
	}
	if depth > maxDepth {
		return nil, tooDeep(node.Line)
	}
	if t.values++; t.values > maxDocumentValues {
		return nil, tooManyValues(node.Line)
	}
	switch token := token.(type) {
	case json.Delim:
		node.Kind = yaml.SequenceNode
		if token == '{' {
			node.Kind = yaml.MappingNode
		}
		for t.tokens.More() {
			child, fault := t.node(depth + 1)
			if fault != nil {
				return nil, fault
			}
			node.Content = append(node.Content, child)
		}
		_, _ = t.tokens.Token() // The closing bracket of a value that is known to be whole.
	case string:
		node.Value, node.Style = token, yaml.DoubleQuotedStyle
	case nil:
		node.Value = "null"
	default:
		node.Value = fmt.Sprint(token)
	}
	return node, nil
}
