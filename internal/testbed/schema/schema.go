// Package schema reads the chart's CRDs and the schema of its values, for the tests
// that describe them and hold them steady. No product code imports it.
package schema

import (
	"encoding/json"
	"iter"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/testbed"
)

// Node is a JSON schema.
type Node struct {
	Ref         string            `json:"$ref"`
	Definitions map[string]*Node  `json:"definitions"`
	Description string            `json:"description"`
	Type        json.RawMessage   `json:"type"`
	AnyOf       []*Node           `json:"anyOf"`
	Format      string            `json:"format"`
	Default     json.RawMessage   `json:"default"`
	Enum        []json.RawMessage `json:"enum"`
	Pattern     string            `json:"pattern"`

	Properties map[string]*Node `json:"properties"`
	Required   []string         `json:"required"`
	// Additional is a Node, or a boolean.
	Additional json.RawMessage `json:"additionalProperties"`
	Items      *Node           `json:"items"`

	Minimum   *float64 `json:"minimum"`
	Maximum   *float64 `json:"maximum"`
	MinLength *float64 `json:"minLength"`
	MaxLength *float64 `json:"maxLength"`
	MinItems  *float64 `json:"minItems"`
	MaxItems  *float64 `json:"maxItems"`

	ListType    string                  `json:"x-kubernetes-list-type"`
	ListKeys    []string                `json:"x-kubernetes-list-map-keys"`
	Validations []struct{ Rule string } `json:"x-kubernetes-validations"`
}

// Types returns the JSON types that the node admits.
func (n *Node) Types() (types []string) {
	for _, other := range n.AnyOf {
		types = append(types, other.Types()...)
	}
	return append(types, strings.FieldsFunc(string(n.Type), func(r rune) bool { return r < 'a' || r > 'z' })...)
}

// Walk yields the node and all below it, by paths such as name.spec.paths[] and name.labels.*.
func (n *Node) Walk(name string) iter.Seq2[string, *Node] {
	return func(yield func(string, *Node) bool) { n.walk(n, name, yield) }
}

func (n *Node) walk(root *Node, path string, yield func(string, *Node) bool) bool {
	if n.Ref != "" {
		n = root.Definitions[strings.TrimPrefix(n.Ref, "#/definitions/")]
	}
	if !yield(path, n) {
		return false
	}
	below := map[string]*Node{}
	for name, property := range n.Properties {
		below["."+name] = property
	}
	if n.Items != nil {
		below["[]"] = n.Items
	}
	if values := new(Node); json.Unmarshal(n.Additional, values) == nil {
		below[".*"] = values
	}
	for _, step := range slices.Sorted(maps.Keys(below)) {
		if !below[step].walk(root, path+step, yield) {
			return false
		}
	}
	return true
}

// CRD is the spec of a CustomResourceDefinition.
type CRD struct {
	Group, Scope string
	Names        struct {
		Kind, Plural, Singular string
		ShortNames, Categories []string
	}
	Versions []struct {
		Name             string
		Served           bool
		Subresources     map[string]json.RawMessage
		SelectableFields []struct{ JSONPath string }
		Schema           struct{ OpenAPIV3Schema *Node }
	}
}

// Chart returns the content of one of the chart's files.
func Chart(t testing.TB, name string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(testbed.Checkout(), "charts", "berth", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// Decode reads YAML or JSON.
func Decode[T any](t testing.TB, text string) (value T) {
	t.Helper()
	data, err := yaml.YAMLToJSON([]byte(text))
	if err == nil {
		err = json.Unmarshal(data, &value)
	}
	if err != nil {
		t.Fatal(err)
	}
	return value
}

// CRDs returns berth's own.
func CRDs(t testing.TB) (crds []CRD) {
	t.Helper()
	files, err := os.ReadDir(filepath.Join(testbed.Checkout(), "charts", "berth", "templates", "crds"))
	if err != nil {
		t.Fatal(err)
	}
	for _, file := range files {
		crds = append(crds, Decode[struct{ Spec CRD }](t, Chart(t, "templates/crds/"+file.Name())).Spec)
	}
	return crds
}
