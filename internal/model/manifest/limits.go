package manifest

import (
	"fmt"

	"go.yaml.in/yaml/v3"
)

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
