package environment

import (
	"maps"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Variables is a container's environment, in order of first definition.
// The zero value is empty.
type Variables struct {
	names  []string
	values map[string]string
}

func (v *Variables) set(name, value string) {
	if v.values == nil {
		v.values = map[string]string{}
	}
	if _, defined := v.values[name]; !defined {
		v.names = append(v.names, name)
	}
	v.values[name] = value
}

func (v Variables) lookup(name string) (string, bool) {
	value, defined := v.values[name]
	return value, defined
}

// CRI returns the variables as the runtime takes them.
func (v Variables) CRI() []*runtimeapi.KeyValue {
	pairs := make([]*runtimeapi.KeyValue, len(v.names))
	for i, name := range v.names {
		pairs[i] = &runtimeapi.KeyValue{Key: name, Value: []byte(v.values[name])}
	}
	return pairs
}

// Map returns a copy of the variables, by name.
func (v Variables) Map() map[string]string {
	values := make(map[string]string, len(v.values))
	maps.Copy(values, v.values)
	return values
}

// Expand returns a command or its arguments with their references replaced.
func (v Variables) Expand(words []string) []string {
	var expanded []string
	for _, word := range words {
		expanded = append(expanded, Expand(word, v.lookup))
	}
	return expanded
}
