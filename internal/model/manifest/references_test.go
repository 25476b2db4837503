package manifest_test

import (
	"os"
	"strings"
	"testing"

	"berth.io/berth/internal/model/manifest"
)

func TestReferencesMustResolve(t *testing.T) {
	app := string(must(os.ReadFile("testdata/app.yaml")))
	others := "\n---\n" + app + "---\n" + configMap("blob") + "binaryData: {a: AA==}\n---\n" + configMap("far, namespace: other")
	const c, v = "f.yaml:9: spec.containers[0].", "f.yaml:9: spec.volumes[0]."
	for text, want := range map[string]string{
		"      envFrom: [{configMapRef: {name: setings}}]":                               c + `envFrom[0].configMapRef.name: ConfigMap default/setings does not exist; did you mean "settings"?`,
		"      envFrom: [{configMapRef: {name: login}}]":                                 c + "envFrom[0].configMapRef.name: ConfigMap default/login does not exist; add it to the manifests, or refer to the Secret of that name",
		"      envFrom: [{configMapRef: {name: far}}]":                                   c + `envFrom[0].configMapRef.name: ConfigMap default/far does not exist; the one in namespace "other"`,
		"      envFrom: [{secretRef: {name: gone, optional: true}}]":                     "",
		"      env: [{name: A, valueFrom: {secretKeyRef: {name: login, key: pasword}}}]": c + `env[0].valueFrom.secretKeyRef.key: Secret default/login has no key "pasword"; did you mean "password"?`,
		"      env: [{name: A, valueFrom: {configMapKeyRef: {name: blob, key: a}}}]":     c + `env[0].valueFrom.configMapKeyRef.key: ConfigMap default/blob has no key "a"`,
		"      resources: {limits: {disk.berth.io/raw: 1}}":                              c + "resources.limits[disk.berth.io/raw]: Pool raw does not exist",
		"  imagePullSecrets: [{name: gone}]":                                             "",

		"  volumes: [{name: v, configMap: {name: blob, items: [{key: a, path: a}]}}]":        "",
		"  volumes: [{name: v, secret: {secretName: login, items: [{key: user, path: a}]}}]": v + `secret.items[0].key: Secret default/login has no key "user"`,
		"  volumes: [{name: v, projected: {sources: [{secret: {name: gone}}]}}]":             v + "projected.sources[0].secret.name: Secret default/gone does not exist",
		"  volumes: [{name: v, persistentVolumeClaim: {claimName: data-db-0}}]":              "",
		"  volumes: [{name: v, persistentVolumeClaim: {claimName: data-db-1}}]":              v + "persistentVolumeClaim.claimName: PersistentVolumeClaim default/data-db-1 does not exist",
	} {
		t.Run(strings.TrimSpace(text), func(t *testing.T) {
			err := parse(t, pod+text+others).CheckReferences(nil)
			if want == "" {
				equal(t, err, nil)
			} else {
				fails(t, err, want)
			}
		})
	}
	fails(t, parse(t, strings.NewReplacer("pool: fast", "pool: fats", "ClassName: fast", "ClassName: slow").Replace(app)).CheckReferences(nil),
		`f.yaml:16: parameters[pool]: Pool fats does not exist; did you mean "fast"?`,
		"f.yaml:74: spec.volumeClaimTemplates[0].spec.storageClassName: StorageClass slow does not exist; add it")
}

func TestStoredObjectsCountUnlessTheSetReplacesThem(t *testing.T) {
	stored := parse(t, configMap("m")+"data: {a: b}").Documents[0].Object
	lookup := func(key manifest.Key) (manifest.Object, bool) { return stored, key == manifest.KeyOf(stored) }
	user := pod + "      env: [{name: A, valueFrom: {configMapKeyRef: {name: m, key: a}}}]\n"
	equal(t, parse(t, user).CheckReferences(lookup), nil)
	fails(t, parse(t, strings.Replace(user, "name: m", "name: other", 1)).CheckReferences(lookup), "f.yaml:9: spec.containers[0].env[0].valueFrom.configMapKeyRef.name")
	fails(t, parse(t, user+"---\n"+configMap("m")).CheckReferences(lookup), "f.yaml:9: spec.containers[0].env[0].valueFrom.configMapKeyRef.key")
}

func TestAnObjectCannotBeDefinedTwice(t *testing.T) {
	set := parse(t, configMap("a")+"---\n"+configMap("a, namespace: other")+"---\n"+configMap("a, namespace: default"))
	fails(t, set.CheckReferences(nil), "f.yaml:11: metadata.name: ConfigMap default/a is also defined at f.yaml:1")
}

// The comparison with a real API server covers the updates on which the two agree.
func TestUpdatesThatOnlyBerthJudges(t *testing.T) {
	claim := func(size, more string) string {
		return "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: a}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: " + size + "}}, " + more + "}}"
	}
	pool := func(directory string) string {
		return "{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: a}, spec: {file: {directory: " + directory + "}}}"
	}
	for name, test := range map[string]struct{ old, next, fields string }{
		"a pod is replaced":       {pod, pod + "      tty: true", ""},
		"a claim grows":           {claim("1Gi", ""), claim("2Gi", ""), ""},
		"a claim keeps its class": {claim("1Gi", "storageClassName: default"), claim("1Gi", ""), ""},
		"an empty class is none":  {claim("1Gi", "storageClassName: default"), claim("1Gi", `storageClassName: ""`), ""},
		"a Pool moves":            {pool("/srv/a"), pool("/srv/b"), "spec.file.directory"},
	} {
		t.Run(name, func(t *testing.T) {
			var fields []string
			for _, err := range manifest.ValidateUpdate(parse(t, test.old).Documents[0].Object, parse(t, test.next).Documents[0].Object) {
				fields = append(fields, err.Field)
			}
			equal(t, strings.Join(fields, " "), test.fields)
		})
	}
}
