package manifest_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/host/manifestfile"
	"berth.io/berth/internal/model/manifest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func parse(t *testing.T, text string) *manifest.Set {
	t.Helper()
	set, err := manifest.Parse("f.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func objects(set *manifest.Set) (list []manifest.Object) {
	for _, d := range set.Documents {
		list = append(list, d.Object)
	}
	return list
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

// fails requires an *Error whose lines begin as wanted.
func fails(t *testing.T, err error, want ...string) {
	t.Helper()
	if _, ok := errors.AsType[*manifest.Error](err); !ok {
		t.Fatalf("got %v, want a *manifest.Error", err)
	}
	lines := strings.Split(err.Error(), "\n")
	for i := range min(len(lines), len(want)) {
		if strings.HasPrefix(lines[i], want[i]) {
			lines[i] = want[i]
		}
	}
	equal(t, lines, want)
}

func configMap(name string) string {
	return "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: " + name + "}\n"
}

func TestDocumentsKeepTheirOrderKeysAndLines(t *testing.T) {
	set := must(manifestfile.Read([]string{"testdata/app.yaml"}, nil))
	var keys []string
	var lines []int
	for _, d := range set.Documents {
		keys, lines = append(keys, manifest.KeyOf(d.Object).String()), append(lines, d.Line)
	}
	equal(t, keys, []string{"Pool fast", "StorageClass fast", "ConfigMap default/settings", "Secret default/login", "StatefulSet default/db"})
	equal(t, lines, []int{1, 10, 18, 29, 36})
	equal(t, set.Documents[2].Object.(*corev1.ConfigMap).Data["start.sh"], "echo one\n---\necho two\n")
	equal(t, set.CheckReferences(nil), nil)
}

func TestAFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	clean := string(must(os.ReadFile("testdata/app.yaml")))
	want := objects(parse(t, clean))
	encode := func(e encoding.Encoding) string {
		return must(e.NewEncoder().String(strings.ReplaceAll(clean, "\n", "\r\n")))
	}
	items := string(must(json.MarshalIndent(want, "", "\t")))
	var stream strings.Builder
	for _, object := range want {
		stream.Write(must(json.Marshal(object)))
	}
	for name, text := range map[string]string{
		"CRLF":                strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                  strings.ReplaceAll(clean, "\n", "\r"),
		"BOM":                 "\ufeff" + clean,
		"BOMs joined by cat":  strings.ReplaceAll(clean, "\n---\n", "\n\ufeff---\n\ufeff"),
		"UTF-16":              encode(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)),
		"UTF-16 big-endian":   encode(unicode.UTF16(unicode.BigEndian, unicode.UseBOM)),
		"comments":            "# top\n" + strings.ReplaceAll(clean, "\n---\n", "\n--- # next\n# more\n") + "# end",
		"empty documents":     "---\n---\n\n---\nnull\n---\n" + clean + "---\n# nothing\n---",
		"directive and ends":  "%YAML 1.2\n---\n" + strings.ReplaceAll(clean, "\n---\n", "\n...\n---\n"),
		"no final newline":    strings.TrimSpace(clean),
		"JSON List":           `{"apiVersion": "v1", "kind": "List", "items": ` + items + "}",
		"JSON stream":         stream.String(),
		"JSON escapes":        strings.NewReplacer("/", `\/`, "ü", `\u00fc`).Replace(stream.String()),
		"JSON with a comment": "# saved\n" + `{"kind": "List", "items": ` + items + "}",
	} {
		t.Run(name, func(t *testing.T) { equal(t, objects(parse(t, text)), want) })
	}
}

func TestJSONKeepsItsOwnMeaning(t *testing.T) {
	set := parse(t, `{"apiVersion": "v1", "kind": "ConfigMapList", "items": [{"metadata": {"name": "a"}, "data": {"a": "yes", "b": "\ud83d\ude00", "c": "null"}}]}`)
	equal(t, set.Documents[0].Object.(*corev1.ConfigMap).Data, map[string]string{"a": "yes", "b": "😀", "c": "null"})
	equal(t, set.Documents[0].Object.GetObjectKind().GroupVersionKind().Kind, "ConfigMap")
}

func TestDirectoriesAndStdinAreRead(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "my manifests")
	for name, text := range map[string]string{
		"b.yml": configMap("b"), "a.yaml": configMap("a"), "c.JSON": `{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "c"}}`,
		"empty.yaml": "", ".a.yaml": "{", "a.yaml~": "{", "README.md": "{", "old.yaml/d.yaml": "{",
	} {
		path := filepath.Join(dir, name)
		equal(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)), nil)
	}
	var got []string
	for _, d := range must(manifestfile.Read([]string{dir, "-"}, strings.NewReader(configMap("e")))).Documents {
		got = append(got, filepath.Base(d.File)+" "+d.Object.GetName())
	}
	equal(t, got, []string{"a.yaml a", "b.yml b", "c.JSON c", "stdin e"})

	_, err := manifestfile.Read([]string{"missing.yaml", "-"}, strings.NewReader("kind: Pod"))
	fails(t, err, "missing.yaml: cannot be read: no such file or directory", "stdin:1: apiVersion: a Pod needs apiVersion v1")
}

func TestClusterKindsAreSkippedWithANotice(t *testing.T) {
	set := parse(t, "apiVersion: v1\nkind: ServiceAccount\nmetadata: {name: web}\nsecrets: []\n---\nkind: NetworkPolicy\nmetadata: {name: deny}\n")
	equal(t, len(set.Documents), 0)
	equal(t, set.Notices, []string{
		`f.yaml:1: skipped ServiceAccount "web": only a cluster needs it`,
		`f.yaml:6: skipped NetworkPolicy "deny": berth does not filter traffic, so the policy is not enforced`,
	})
}

func TestObjectsSavedFromAClusterLoseWhatItAdded(t *testing.T) {
	set := must(manifestfile.Read([]string{"testdata/saved.yaml"}, nil))
	want := parse(t, `
apiVersion: v1
kind: Pod
metadata: {name: web-5d9c-x7k2p, generateName: web-5d9c-, namespace: shop}
spec:
  containers: [{name: web, image: "nginx:1.27", volumeMounts: []}]
  volumes: []
  preemptionPolicy: PreemptLowerPriority
  priority: 0
  serviceAccountName: default
  tolerations: [{effect: NoExecute, key: node.kubernetes.io/not-ready, operator: Exists, tolerationSeconds: 300}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data, namespace: shop, annotations: {pv.kubernetes.io/bound-by-controller: "yes"}}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}, volumeName: pvc-5c2d}`)
	equal(t, objects(set), objects(want))
	equal(t, set.Notices, []string{
		`testdata/saved.yaml:3: Pod shop/web-5d9c-x7k2p: saved from a cluster; it runs here, not on node "worker-3"`,
		`testdata/saved.yaml:3: Pod shop/web-5d9c-x7k2p: left out volume "kube-api-access-9zq4m", the token that the cluster added`,
	})
}

func TestASavedSnapshotStandsForTheDataThatItHad(t *testing.T) {
	const head = "{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, "
	saved := parse(t, head+"metadata: {name: s, uid: 7a1f}, spec: {source: {persistentVolumeClaimName: data}}}")
	equal(t, objects(saved), objects(parse(t, head+"metadata: {name: s}, spec: {source: {volumeSnapshotContentName: snapshot-7a1f}}}")))
}

func BenchmarkInput(b *testing.B) {
	app := string(must(os.ReadFile("testdata/app.yaml"))) + "---\n"
	for _, copies := range []int{10, 100} {
		text := []byte(strings.Repeat(app, copies))
		b.Run(fmt.Sprintf("%d objects in %d KiB", len(must(manifest.Parse("f.yaml", text)).Documents), len(text)>>10), func(b *testing.B) {
			for b.Loop() {
				must(manifest.Parse("f.yaml", text))
			}
		})
	}
}

func FuzzParse(f *testing.F) {
	f.Add(must(os.ReadFile("testdata/app.yaml")))
	f.Add(must(os.ReadFile("testdata/saved.yaml")))
	f.Add([]byte(`{"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": {"parallelism": 1e0}} []`))
	f.Add([]byte("apiVersion: v1\nkind: Pod\nmetadata: &m {name: a}\nspec: {containers: [{<<: [*m], image: !!str i}]}"))
	f.Fuzz(func(t *testing.T, data []byte) {
		set, err := manifest.Parse("f.yaml", data)
		if err != nil {
			if bad, ok := errors.AsType[*manifest.Error](err); !ok || bad.Problems[0].Cause == "" {
				t.Fatalf("%#v does not say what is wrong", err)
			}
			return
		}
		_ = set.CheckReferences(nil)
		for _, object := range objects(set) {
			first := string(must(json.Marshal(object)))
			again := parse(t, first).Documents[0].Object
			equal(t, string(must(json.Marshal(again))), first)
			equal(t, len(manifest.ValidateUpdate(object, again)), 0)
		}
	})
}
