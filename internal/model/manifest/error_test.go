package manifest_test

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/internal/host/manifestfile"
	"berth.io/berth/internal/model/manifest"
)

// pod ends on line 8, inside its container.
const pod = `apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
    - name: web
      image: nginx
`

func TestBadInputNamesTheLineFieldAndFix(t *testing.T) {
	const c = "f.yaml:9: spec.containers[0]."
	for name, test := range map[string]struct{ text, want string }{
		"misspelt field":       {pod + "      comand: [a]", c + `comand: unknown field; did you mean "command"?`},
		"wrong case":           {pod + "      workingdir: /", c + `workingdir: unknown field; did you mean "workingDir"?`},
		"indented too far":     {pod + "      volumes: []", c + "volumes: unknown field; check its indentation: it belongs under spec"},
		"indented too little":  {pod + "  env: []", "f.yaml:9: spec.env: unknown field; check its indentation: it belongs under spec.containers"},
		"invented field":       {pod + "  flavour: a", "f.yaml:9: spec.flavour: unknown field; remove it"},
		"empty field name":     {pod + `  "": a`, "f.yaml:9: spec"},
		"number for a string":  {pod + "      args: [sleep, 5]", c + "args[1]: expected a string, found a number; put the value in quotes"},
		"off for a string":     {pod + "      args: [off]", c + "args[0]: expected a string, found a boolean; put the value in quotes"},
		"string for a list":    {pod + "      command: ls", c + `command: expected a list, found a string; begin each item with "- "`},
		"string for a boolean": {pod + `      tty: "yes"`, c + "tty: expected a boolean, found a string; write true or false"},
		"number for a mapping": {pod + "      ports: [80]", c + "ports[0]: expected a mapping, found a number; its fields include name, hostPort, containerPort"},
		"unit on a number":     {pod + "  activeDeadlineSeconds: 5s", "f.yaml:9: spec.activeDeadlineSeconds: expected a whole number, found a string"},
		"number past 64 bits":  {pod + "  activeDeadlineSeconds: 9223372036854775808.0", "f.yaml:9: spec.activeDeadlineSeconds: the number does not fit in 64 bits"},
		"size in GB":           {pod + "      resources: {limits: {memory: 2 GB}}", c + `resources.limits[memory]: "2 GB" is not a quantity; did you mean 2Gi?`},
		"endless quantity":     {pod + `      resources: {limits: {cpu: "1e-999999999"}}`, c + "resources.limits[cpu]: the quantity is out of range"},
		"custom tag":           {pod + "      workingDir: !env HOME", c + "workingDir: YAML tags are not supported"},
		"duplicate key":        {pod + "      image: httpd", c + "image: duplicate key, first set on line 8; keep one"},
		"duplicate in JSON":    {"{\"apiVersion\": \"v1\", \"kind\": \"Secret\",\n\"type\": \"a\",\n\"type\": \"b\"}", "f.yaml:3: type: duplicate key, first set on line 2"},
		"unsupported field":    {pod + "  hostUsers: false", "f.yaml:9: spec.hostUsers: not supported by berth: "},
		"invalid value":        {pod + "  restartPolicy: never", `f.yaml:9: spec.restartPolicy: unsupported value: "never": supported values: "Always", "OnFailure", "Never"`},
		"missing field":        {pod + "    - name: b", "f.yaml:9: spec.containers[1].image: required value"},
		"missing volume":       {pod + "      volumeMounts: [{name: dat, mountPath: /d}]\n  volumes: [{name: data}]", c + `volumeMounts[0].name: the pod has no volume "dat"; add it to the pod's volumes, or use one of data`},
		"bad label key":        {"apiVersion: v1\nkind: Secret\nmetadata:\n  name: a\n  labels:\n    a: b\n    c d: e", `f.yaml:7: metadata.labels: invalid value: "c d"`},
		"bad stringData key":   {"apiVersion: v1\nkind: Secret\nmetadata: {name: a}\nstringData:\n  a/b: c", `f.yaml:5: data[a/b]: invalid value: "a/b"`},
		"bad Pool":             {"apiVersion: berth.io/v1alpha1\nkind: Pool\nmetadata: {name: a}\nspec:\n  file:\n    directory: pool", "f.yaml:6: spec.file.directory: "},
		"claim and template":   {pod + "  resourceClaims: [{name: a, resourceClaimName: b, resourceClaimTemplateName: c}]", "f.yaml:9: spec.resourceClaims[0].resourceClaimTemplateName: cannot be set together with resourceClaimName"},
		"empty request":        {"{apiVersion: resource.k8s.io/v1, kind: ResourceClaim, metadata: {name: a}, spec: {devices: {requests: [{name: b}]}}}", "f.yaml:1: spec.devices.requests[0]: required value: set one of exactly, firstAvailable"},
		"slice on no node":     {"{apiVersion: resource.k8s.io/v1, kind: ResourceSlice, metadata: {name: a}, spec: {driver: b, pool: {name: c, resourceSliceCount: 1}}}", "f.yaml:1: spec: required value: set one of nodeName, nodeSelector, allNodes"},
		"misspelt kind":        {"apiVersion: apps/v1\nkind: Deploymnet", `f.yaml:2: kind: unknown kind "Deploymnet"; did you mean "Deployment"?`},
		"misspelt skipped":     {"kind: ingress", `f.yaml:1: kind: unknown kind "ingress"; did you mean "Ingress"?`},
		"kind with pods":       {"kind: CronJob", "f.yaml:1: kind: not supported by berth: "},
		"no kind":              {"\nservices: {}", "f.yaml:2: kind: required value"},
		"capital Kind":         {"apiVersion: v1\nKind: Pod", `f.yaml:2: Kind: unknown field; did you mean "kind"?`},
		"old apiVersion":       {"kind: Deployment\napiVersion: extensions/v1beta1", `f.yaml:2: apiVersion: a Deployment needs apiVersion apps/v1, found "extensions/v1beta1"`},
		"misspelt items":       {"kind: List\nitem: []", `f.yaml:2: item: unknown field; did you mean "items"?`},
		"bare list":            {"- kind: Pod", "f.yaml:1: expected an object with apiVersion and kind, found a list"},
		"no marker":            {"kind: Ingress\nkind: Pod", `f.yaml:2: kind: duplicate key, first set on line 1; put a line of "---" between two objects`},
		"tab":                  {pod + "\ttty: true", "f.yaml:9: not valid YAML: the line is indented with a tab; use spaces"},
		"uneven indentation":   {pod + "     tty: true\n  hostIPC: true", "f.yaml:9: not valid YAML: "},
		"indented first line":  {" " + pod, "f.yaml:2: not valid YAML: "},
		"open quote":           {pod + "      workingDir: \"/a\n      tty: true\n", "f.yaml:9: not valid YAML: found unexpected end of stream; close the quote"},
		"template":             {pod + "  {{- if .Values.a }}\n", "f.yaml:9: not valid YAML: the line holds a template"},
		"no-break space":       {"apiVersion:\u00a0v1\nkind: Pod\n", "f.yaml:1: not valid YAML: the line holds a no-break space"},
		"C comment":            {"// saved\n{\n\"kind\": \"Pod\"}", "f.yaml:1: not valid YAML: a comment begins with #"},
		"Pool name":            {"{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: A}, spec: {file: {directory: /srv/a}}}", "f.yaml:1: metadata.name: invalid value"},
		"JSON comma":           {"{\n\"kind\": \"Pod\"\n\"a\": 1}", "f.yaml:3: not valid JSON: "},
		"JSON cut short":       {"{\n\"kind\": \"Pod\",\n\"spec\": {", "f.yaml:3: not valid JSON: unexpected end"},
		"Latin-1":              {pod + "# caf\xe9", "f.yaml:9: the line is not UTF-8 text; save the file as UTF-8"},
		"UTF-16 cut short":     {"\xff\xfea\x00b", "f.yaml:1: the line is not UTF-8 text"},
		"UTF-16 with no mark":  {"k\x00:\x00", "f.yaml:1: the line is not UTF-8 text; save the file as UTF-8"},
		"UTF-32":               {"\xff\xfe\x00\x00k\x00\x00\x00", "f.yaml:1: the line is not UTF-8 text; save the file as UTF-8"},
		"terminal escape":      {pod + `  "\e[2J": a`, `f.yaml:9: spec.\x1b[2J: unknown field`},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := manifest.Parse("f.yaml", []byte(test.text))
			fails(t, err, test.want)
		})
	}
}

func TestEveryProblemIsListed(t *testing.T) {
	_, err := manifest.Parse("f.yaml", []byte(pod+"      tty: 1\n      arg: []\n---\na: [\n---\n"+pod+"  hostname: A\n  hostUsers: false\n"))
	fails(t, err, "f.yaml:9: spec.containers[0].tty", "f.yaml:10: spec.containers[0].arg", "f.yaml:12: not valid YAML",
		"f.yaml:22: spec.hostname", "f.yaml:23: spec.hostUsers")
}

func TestLocateFallsBackToTheNearestParent(t *testing.T) {
	d, container := parse(t, pod).Documents[0], field.NewPath("spec", "containers").Index(0)
	equal(t, d.Locate(nil), nil)
	fails(t, d.Locate(field.ErrorList{field.Forbidden(container.Child("image"), "a"), field.Forbidden(container.Child("tty"), "b")}),
		"f.yaml:7: spec.containers[0].tty: b", "f.yaml:8: spec.containers[0].image: a")
}

func TestErrorsNeverShowASecretsValue(t *testing.T) {
	for _, body := range []string{
		"data: {a: s3cr3t!}", "stringData: {a: 31337}", "stringData: {a: [s3cr3t]}", "stringData: s3cr3t", "stringData:\n  a: *s3cr3t",
		"stringData:\n  a: !s3cr3t", "type: kubernetes.io/dockerconfigjson\nstringData: {.dockerconfigjson: s3cr3t}",
	} {
		_, err := manifest.Parse("f.yaml", []byte("apiVersion: v1\nkind: Secret\nmetadata: {name: a}\n"+body))
		if err == nil || strings.Contains(err.Error(), "s3cr3t") || strings.Contains(err.Error(), "31337") {
			t.Errorf("%q: got %v, want an error without the value", body, err)
		}
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestInputPastALimitIsRefused(t *testing.T) {
	var bomb strings.Builder
	bomb.WriteString("a0: &a0 [x, x]\n")
	for i := range 40 {
		fmt.Fprintf(&bomb, "a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	huge := strings.Repeat("x", 3<<20)
	for name, test := range map[string]struct{ text, want string }{
		"large YAML":       {pod + "---\na: " + huge, "f.yaml:10: the document is over 3 MiB"},
		"large JSON":       {"\n" + `{"a": "` + huge + `"}`, "f.yaml:2: the document is over 3 MiB"},
		"large values":     {configMap("a") + "data: {a: " + huge[:1<<20+1] + "}", "f.yaml:4: data: the values come to over 1 MiB"},
		"deep YAML":        {"a: " + strings.Repeat("[", 101) + strings.Repeat("]", 101), "f.yaml:1: nested more than 100 levels"},
		"endless YAML":     {"a: " + strings.Repeat("[", 1<<20), "f.yaml:1: nested more than 100 levels"},
		"deep JSON":        {strings.Repeat(`{"a":`, 101) + "1" + strings.Repeat("}", 101), "f.yaml:1: nested more than 100 levels"},
		"endless JSON":     {strings.Repeat(`{"a":`, 1<<18), "f.yaml:1: nested more than 100 levels"},
		"alias bomb":       {bomb.String(), "f.yaml:1: the document has over 300000 keys and values"},
		"large aliases":    {"a: &a " + huge[:1<<20] + "\nb: [*a, *a, *a]", "f.yaml:1: aliases expand the document to over 3 MiB"},
		"circular alias":   {"a: &a {<<: *a}", "f.yaml:1: nested more than 100 levels"},
		"many documents":   {strings.Repeat("---\n", 10001), "f.yaml:10001: the file has over 10000 YAML documents"},
		"many JSON values": {`{"a": [` + strings.Repeat("1,", 300000) + "1]}", "f.yaml:1: the document has over 300000 keys and values"},
		"long list":        {pod + "      args: [" + strings.Repeat("a,", 10001) + "]", "f.yaml:9: spec.containers[0].args: the list has over 10000 items"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := manifest.Parse("f.yaml", []byte(test.text))
			fails(t, err, test.want)
		})
	}
	_, err := manifestfile.Read([]string{"-"}, endless{})
	fails(t, err, "stdin: the file is over 32 MiB")

	_, err = manifest.Parse("f.yaml", []byte(strings.Repeat(pod+"      args: ["+strings.Repeat("a,", 10000)+"]\n---\n", 101)))
	fails(t, err, "f.yaml:991: the manifests have over 1000000 fields in all; apply them in parts")

	_, err = manifest.Parse("f.yaml", []byte(strings.Repeat("kind: a\n---\n", 1000)))
	lines := strings.Split(err.Error(), "\n")
	equal(t, lines[100:], []string{"there are more problems than these 100"})
}

func TestTheSizeLimitIsForEachDocument(t *testing.T) {
	large := configMap("a") + "data: {a: " + strings.Repeat("x", 1<<20) + "}\n---\n"
	equal(t, len(parse(t, strings.Repeat(large, 4)).Documents), 4)
}
