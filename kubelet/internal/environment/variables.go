package environment

import (
	"fmt"
	"maps"
	"net"
	"strconv"
	"strings"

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
func (v Variables) Map() map[string]string { return maps.Clone(v.values) }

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

// link adds the variables by which a container finds a Service that has an address.
func (v *Variables) link(service *corev1.Service) {
	ip := service.Spec.ClusterIP
	if ip == "" || ip == corev1.ClusterIPNone {
		return
	}
	upper := func(name string) string { return strings.ToUpper(strings.ReplaceAll(name, "-", "_")) }
	prefix := upper(service.Name)
	v.set(prefix+"_SERVICE_HOST", ip)
	for i, port := range service.Spec.Ports {
		number, protocol := strconv.Itoa(int(port.Port)), strings.ToLower(string(port.Protocol))
		url := protocol + "://" + net.JoinHostPort(ip, number)
		if i == 0 {
			v.set(prefix+"_SERVICE_PORT", number)
			v.set(prefix+"_PORT", url)
		}
		if port.Name != "" {
			v.set(prefix+"_SERVICE_PORT_"+upper(port.Name), number)
		}
		name := fmt.Sprintf("%s_PORT_%s_%s", prefix, number, port.Protocol)
		v.set(name, url)
		v.set(name+"_PROTO", protocol)
		v.set(name+"_PORT", number)
		v.set(name+"_ADDR", ip)
	}
}
