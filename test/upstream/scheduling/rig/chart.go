package rig

import (
	"path"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/testbed"
)

// render returns some of the chart's templates. Each setting is KEY=VALUE.
func (r *Rig) render(templates string, settings ...string) string {
	args := []string{"template", "berth", filepath.Join(testbed.Checkout(), "charts/berth"), "--namespace=" + Namespace, "--set=image=berth", "--show-only=templates/" + templates}
	for _, setting := range settings {
		args = append(args, "--set="+setting)
	}
	return testbed.Command(r.t, testbed.Built(r.t, "tools/helm"), args...)
}

// install creates the objects of some of the chart's templates.
func (r *Rig) install(templates string) {
	for document := range strings.SplitSeq("\n"+r.render(templates), "\n---\n") {
		var object metav1.PartialObjectMetadata
		if r.Must(yaml.Unmarshal([]byte(document), &object)); object.Kind == "" {
			continue
		}
		resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
		url := path.Join("/apis", object.APIVersion)
		if resource.Group == "" {
			url = path.Join("/api", object.APIVersion)
		}
		if object.Namespace != "" {
			url = path.Join(url, "namespaces", object.Namespace)
		}
		r.Must(r.Client.Discovery().RESTClient().Post().AbsPath(url, resource.Resource).
			SetHeader("Content-Type", "application/yaml").Body([]byte(document)).Do(r.t.Context()).Error())
	}
}

// ChartConfig returns the flag for the configuration that the chart gives berth-scheduler.
func (r *Rig) ChartConfig(settings ...string) string {
	var object corev1.ConfigMap
	r.Must(yaml.Unmarshal([]byte(r.render("scheduler-config.yaml", settings...)), &object))
	return r.Config(object.Data["config.yaml"])
}
