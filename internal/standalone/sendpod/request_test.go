package sendpod

import (
	"fmt"
	"strings"
	"testing"

	"berth.io/berth/api/podconfig"
)

const (
	body  = `metadata: {name: p, namespace: ns}, spec: {containers: [{name: c, image: i}]}`
	plain = `{apiVersion: v1, kind: Pod, ` + body + `}`
)

func TestRequestsAreReadOrRefused(t *testing.T) {
	for name, c := range map[string]struct {
		operation int32
		yaml      string
		want      string
	}{
		"YAML":                        {1, plain, "[Pod ns/p]"},
		"wrapped":                     {4, "kubepod: " + plain, "[Pod ns/p]"},
		"wrapped by a typed client":   {6, `{"KubePod": {` + body + `}}`, "[Pod ns/p]"},
		"a name is enough to delete":  {2, "metadata: {name: p}", "[Pod default/p]"},
		"and to reconcile":            {5, "kubepod: {metadata: {name: p}}", "[Pod default/p]"},
		"but not to add":              {1, "metadata: {name: p}", "kind"},
		"nor for one of several":      {3, "metadata: {name: p}\n---\nmetadata: {name: q}", "kind"},
		"an empty SET":                {0, "", "[]"},
		"an empty ADD":                {1, "", "no object"},
		"a SET of nothing berth runs": {0, "{apiVersion: v1, kind: Namespace, metadata: {name: x}}", "no object"},
		"a fault in a wrapped pod":    {1, "kubepod: {metadata: {name: p}, spec: {containerz: []}}", "spec.containerz"},
		"an unknown operation":        {7, plain, "Operation"},
		"too large":                   {1, plain + strings.Repeat("\n", maxYAML), "3 MiB"},
	} {
		request, err := parse(&podconfig.PodInfo{Operation: c.operation, Yaml: []byte(c.yaml)})
		got := fmt.Sprint(request.Keys)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) || (err == nil) != strings.HasPrefix(c.want, "[") {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestARequestPastALimitIsRefused(t *testing.T) {
	wrapped := "kubepod: " + plain
	for want, info := range map[string]*podconfig.PodInfo{
		"the Source must be at most 253 bytes": {Yaml: []byte(plain), Source: strings.Repeat("s", maxSource+1)},
		"kind":                                 {Yaml: []byte(wrapped + strings.Repeat("\n", maxBare+1-len(wrapped)))},
	} {
		if _, err := parse(info); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
		if info.Source != "" {
			info.Source = info.Source[1:]
		} else {
			info.Yaml = info.Yaml[:maxBare]
		}
		if _, err := parse(info); err != nil {
			t.Errorf("at the limit: %v", err)
		}
	}
}

func BenchmarkInput(b *testing.B) {
	for _, pods := range []int{10, 100} {
		b.Run(fmt.Sprint(pods, " pods"), func(b *testing.B) {
			info := new(podconfig.PodInfo)
			for i := range pods {
				info.Yaml = fmt.Appendf(info.Yaml, "---\n%s\n", strings.Replace(plain, "name: p", fmt.Sprint("name: p", i), 1))
			}
			for b.Loop() {
				if request, err := parse(info); err != nil || len(request.Keys) != pods {
					b.Fatal(err)
				}
			}
		})
	}
}

func FuzzRequest(f *testing.F) {
	f.Add(int32(1), "kubepod: {"+body+"}")
	f.Add(int32(0), plain)
	f.Add(int32(2), "metadata: {name: p}")
	f.Fuzz(func(t *testing.T, operation int32, yaml string) {
		request, err := parse(&podconfig.PodInfo{Operation: operation, Yaml: []byte(yaml)})
		if err == nil && request.Stores() && len(request.Set.Documents) != len(request.Keys) {
			t.Errorf("%d keys for %d objects", len(request.Keys), len(request.Set.Documents))
		}
	})
}
