package environment

import (
	"maps"

	corev1 "k8s.io/api/core/v1"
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
// Substitution stops once they are too long for the kernel to run.
func (v Variables) Expand(words []string) []string {
	var expanded []string
	size := 0
	for _, word := range words {
		if size <= maxStrings {
			word = Expand(word, v.lookup)
		}
		expanded, size = append(expanded, word), size+len(word)
	}
	return expanded
}

// Literal returns the container's env as written, which is all that Kubernetes
// gives a probe's command. A variable with valueFrom is empty.
func Literal(container *corev1.Container) Variables {
	var v Variables
	for _, env := range container.Env {
		v.set(env.Name, env.Value)
	}
	return v
}
