package manifest

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"sort"
	"strconv"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"
)

// parse returns the part's documents, with the file's line numbers. Only JSON
// can hold more than one.
func (p part) parse() ([]*yaml.Node, *fault) {
	// A bare first key shows YAML's flow style, whose faults must not be put in JSON's terms.
	if inside, braced := strings.CutPrefix(strings.TrimSpace(p.text), "{"); !braced || strings.IndexFunc(strings.TrimSpace(inside), unicode.IsLetter) == 0 {
		return p.parseYAML()
	}
	roots, fault := p.parseJSON()
	if fault != nil {
		// YAML's flow style may begin just like JSON.
		if flow, notYAML := p.parseYAML(); notYAML == nil {
			return flow, nil
		}
	}
	return roots, fault
}

func (p part) parseYAML() ([]*yaml.Node, *fault) {
	if len(p.text) > maxDocumentBytes {
		return nil, tooLarge(p.line)
	}
	root, err := yamlRoot(p.text)
	if err != nil {
		return nil, p.syntaxFault(err)
	}
	if root == nil {
		return nil, nil
	}
	shiftLines(root, p.line-1)
	if fault := checkExpansion(root); fault != nil {
		return nil, fault
	}
	return []*yaml.Node{root}, nil
}

// yamlRoot returns nil for text with no content.
func yamlRoot(text string) (*yaml.Node, error) {
	var document, next yaml.Node
	decoder := yaml.NewDecoder(strings.NewReader(text))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	// The parser ends a document, with no error, at a line indented less than the first.
	if err := decoder.Decode(&next); !errors.Is(err, io.EOF) {
		return nil, errors.New("text follows the end of the document")
	}
	return document.Content[0], nil
}

func shiftLines(node *yaml.Node, by int) {
	node.Line += by
	for _, child := range node.Content {
		shiftLines(child, by)
	}
}

var yamlError = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)$`)

func (p part) syntaxFault(err error) *fault {
	match := yamlError.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(match[1])
	message := match[2]
	if strings.Contains(message, "exceeded max depth") {
		return tooDeep(p.line + max(line-1, 0))
	}
	lines := strings.SplitAfter(p.text, "\n")
	// The parser names the line where the enclosing block began, or none. The
	// shortest prefix that fails in the same way ends on the line at fault.
	if len(p.text) <= 256<<10 {
		line = 1 + sort.Search(len(lines)-1, func(i int) bool {
			_, again := yamlRoot(strings.Join(lines[:i+1], ""))
			return again != nil && again.Error() == err.Error()
		})
	}
	index := min(max(line, 1), len(lines)) - 1
	// These two read as plain text, and fail only on a later line.
	if index > 0 && strings.Contains(lines[index-1], ":\u00a0") {
		index--
	}
	if strings.HasPrefix(p.text, "//") {
		index = 0
	}
	return &fault{p.line + index, "not valid YAML: " + explainSyntax(message, lines[index])}
}

func explainSyntax(message, line string) string {
	indent := line[:len(line)-len(strings.TrimLeft(line, " \t"))]
	switch {
	case strings.Contains(indent, "\t"):
		return "the line is indented with a tab; use spaces"
	case strings.Contains(line, "\u00a0"):
		return "the line holds a no-break space; use plain spaces"
	case strings.HasPrefix(line[len(indent):], "//"):
		return "a comment begins with #, not //"
	case strings.HasPrefix(line, "```"):
		return "the line is a Markdown fence; remove it"
	case strings.Contains(line, "{{"):
		return "the line holds a template; render it first, as with helm template"
	case strings.HasPrefix(message, "unknown anchor"):
		// The name is left out: it may be a password that begins with a star.
		return "an alias has no anchor in this document; put a value that begins with * in quotes"
	case strings.Contains(message, "mapping values"):
		return message + "; check the indentation, and put a value that holds \": \" in quotes"
	case strings.Contains(message, "end of stream"):
		return message + "; close the quote"
	case strings.Contains(message, "expected ','"), strings.Contains(message, "node content"):
		return message + "; check the brackets and commas"
	case strings.Contains(message, "cannot start any token"):
		return message + "; put the value in quotes"
	case strings.Contains(message, "escape"), strings.Contains(message, "hexdecimal"):
		return message + "; double the backslash, or use single quotes"
	case strings.Contains(message, "control characters"):
		return message + "; remove them, or write them as escapes in double quotes"
	}
	return message + "; check the indentation and quotes"
}

const (
	maxFileBytes = 32 << 20
	// maxDocumentBytes is the API server's limit for a request.
	maxDocumentBytes = 3 << 20
	maxDepth         = 100
	maxItems         = 10000
	// The counts bound memory, which short values and aliases would multiply.
	maxDocumentValues = 300_000
	maxFileDocuments  = 10_000
	maxSetFields      = 1_000_000
	maxProblems       = 100
)

func tooLarge(line int) *fault {
	return &fault{line, fmt.Sprintf("the document is over %d MiB; keep large data in a volume, or split a List into documents", maxDocumentBytes>>20)}
}

func tooManyValues(line int) *fault {
	return &fault{line, fmt.Sprintf("the document has over %d keys and values, counting those behind aliases; split it", maxDocumentValues)}
}

func tooDeep(line int) *fault {
	return &fault{line, fmt.Sprintf("nested more than %d levels deep; look for an unclosed bracket, or an alias inside its own anchor", maxDepth)}
}

// checkExpansion refuses a document that is too deep or too large once its
// aliases are followed. It stops at the limit, so later walks need no guard.
func checkExpansion(root *yaml.Node) *fault {
	size, values := 0, 0
	var walk func(node *yaml.Node, depth int) *fault
	walk = func(node *yaml.Node, depth int) *fault {
		if depth > maxDepth {
			return tooDeep(node.Line)
		}
		node = resolve(node)
		if size += 1 + len(node.Value); size > maxDocumentBytes {
			return &fault{root.Line, fmt.Sprintf("aliases expand the document to over %d MiB; use fewer of them", maxDocumentBytes>>20)}
		}
		if values++; values > maxDocumentValues {
			return tooManyValues(root.Line)
		}
		for _, child := range node.Content {
			if fault := walk(child, depth+1); fault != nil {
				return fault
			}
		}
		return nil
	}
	return walk(root, 1)
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}
