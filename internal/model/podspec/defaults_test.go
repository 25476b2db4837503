package podspec_test

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/model/podspec"
)

// Each default and rule is compared with a real API server in test/upstream/manifests.
func TestAPodFromADefaultedTemplateIsDefaultedLikeAnyOther(t *testing.T) {
	var written corev1.Pod
	if err := yaml.UnmarshalStrict([]byte(`
metadata:
  annotations: {container.apparmor.security.beta.kubernetes.io/web: unconfined}
spec:
  hostNetwork: true
  volumes: [{name: scratch}, {name: login, secret: {secretName: login}}]
  containers:
    - name: web
      image: nginx
      ports: [{containerPort: 80}]
      resources: {limits: {berth.io/fuse: 1}}
      readinessProbe: {httpGet: {port: 80}}`), &written); err != nil {
		t.Fatal(err)
	}
	template := corev1.PodTemplateSpec{Spec: *written.Spec.DeepCopy()}
	podspec.DefaultTemplate(&template)
	made := &corev1.Pod{ObjectMeta: written.ObjectMeta, Spec: template.Spec}
	podspec.Default(made)
	podspec.Default(made)
	podspec.Default(&written)
	if diff := cmp.Diff(&written, made); diff != "" {
		t.Errorf("(-written +made):\n%s", diff)
	}
	if errs := podspec.Validate(made); len(errs) > 0 {
		t.Error(errs)
	}
}
