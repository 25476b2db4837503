package environment_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/yaml"

	"berth.io/berth/kubelet/internal/environment"
)

type objects struct{}

func (objects) ConfigMap(_ context.Context, _, name string) (*corev1.ConfigMap, error) {
	if name != "settings" {
		return nil, apierrors.NewNotFound(corev1.Resource("configmaps"), name)
	}
	return &corev1.ConfigMap{Data: map[string]string{"A": "map", "B": "$(A)"}}, nil
}

func (objects) Secret(_ context.Context, _, name string) (*corev1.Secret, error) {
	if name != "key" {
		return nil, apierrors.NewServiceUnavailable("no answer")
	}
	return &corev1.Secret{Data: map[string][]byte{"A": []byte("hush"), "BINARY": []byte("hush\x00")}}, nil
}

func build(t *testing.T, spec string) (environment.Variables, error) {
	t.Helper()
	pod, container := &corev1.Pod{}, &corev1.Container{}
	pod.Name, pod.Namespace = "db-0", "shop"
	if err := yaml.UnmarshalStrict([]byte(spec), container); err != nil {
		t.Fatal(err)
	}
	return environment.Build(t.Context(), objects{}, pod, container, nil)
}

func TestLaterVariablesSeeAndReplaceEarlierOnes(t *testing.T) {
	variables, err := build(t, `
envFrom:
- configMapRef: {name: settings}
- {prefix: P_, configMapRef: {name: settings}}
- configMapRef: {name: absent, optional: true}
resources: {requests: {cpu: 2}}
env:
- {name: A, value: "$(A)+$(POD)"}
- {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
- {name: CPU, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
- {name: WORD, valueFrom: {secretKeyRef: {name: key, key: A}}}
- {name: B, valueFrom: {configMapKeyRef: {name: settings, key: absent, optional: true}}}
- {name: URL, value: "$(WORD)@$(POD)"}`)
	var got []string
	for _, pair := range variables.CRI() {
		got = append(got, fmt.Sprintf("%s=%s", pair.Key, pair.Value))
	}
	got = append(got, variables.Expand([]string{"--to=$(URL)"})...)
	want := strings.Fields("A=map+$(POD) B=$(A) P_A=map P_B=$(A) POD=db-0 CPU=2 WORD=hush URL=hush@db-0 --to=hush@db-0")
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestErrorsNameTheCauseAndNeverAValue(t *testing.T) {
	doubling := "env:\n- {name: A, value: x}\n" + strings.Repeat("- {name: A, value: $(A)$(A)}\n", 16)
	for spec, want := range map[string]string{
		"envFrom: [configMapRef: {name: absent}]":                          "envFrom[0]: ConfigMap shop/absent",
		"envFrom: [secretRef: {name: unreachable, optional: true}]":        "no answer",
		"envFrom: [secretRef: {name: key}]":                                "key BINARY: the value holds a NUL",
		"env: [{name: X, valueFrom: {secretKeyRef: {name: key, key: C}}}]": `env X: Secret shop/key has no key "C"`,
		"env: [{name: X, valueFrom: {}}]":                                  "valueFrom needs one of",
		doubling + "- {name: B, value: $(A)$(A)}":                          "env B: the variable passes the limit",
		doubling + strings.Repeat("- {name: B, value: $(A)}\n", 100):       "the container's variables pass the limit",
	} {
		if _, err := build(t, spec); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hush") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
