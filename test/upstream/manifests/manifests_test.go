package manifests_test

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestBerthAgreesWithTheAPIServer(t *testing.T) {
	server := startServer(t)
	counts := map[string]int{}
	for _, sample := range samples(t) {
		counts[sample.verdict]++
		t.Run(sample.name, func(t *testing.T) {
			switch sample.verdict {
			case "valid":
				sameDefaults(t, server, sample)
			case "invalid":
				sameFields(t, server, sample)
			case "refused":
				refusedByBerthAlone(t, server, sample)
			case "allowed", "denied":
				sameUpdate(t, server, sample)
			default:
				t.Fatalf("unknown verdict %q", sample.verdict)
			}
		})
	}
	t.Log(counts)
	if counts["valid"] < 100 || counts["invalid"] < 100 {
		t.Errorf("the corpus has %v, want at least 100 valid and 100 invalid manifests", counts)
	}
}

func read(t *testing.T, text []byte) manifest.Object {
	t.Helper()
	set, err := manifest.Parse("sample", text)
	must(t, err)
	return set.Documents[0].Object
}

func problems(t *testing.T, text []byte) []manifest.Problem {
	t.Helper()
	_, err := manifest.Parse("sample", text)
	bad, ok := errors.AsType[*manifest.Error](err)
	if !ok {
		t.Fatalf("berth's answer is %v, want a *manifest.Error", err)
	}
	return bad.Problems
}

func sameDefaults(t *testing.T, server server, sample sample) {
	theirs, err := server.send(t, "POST", sample.manifest, true)
	must(t, err)
	saved, err := yaml.Marshal(theirs)
	must(t, err)
	dropBookkeeping(theirs)
	options := cmp.Options{
		cmpopts.EquateEmpty(),
		cmpopts.IgnoreTypes(corev1.PodStatus{}, corev1.PersistentVolumeClaimStatus{}),
		cmpopts.IgnoreFields(metav1.ObjectMeta{}, "UID", "Generation", "CreationTimestamp", "ManagedFields"),
	}
	if diff := cmp.Diff(theirs, read(t, sample.manifest), options); diff != "" {
		t.Errorf("defaults (-server +berth):\n%s", diff)
	}
	if pod, ok := theirs.(*corev1.Pod); ok {
		pod.Spec.NodeName = "" // A saved pod does not keep its node.
	}
	if diff := cmp.Diff(theirs, read(t, saved), options); diff != "" {
		t.Errorf("the server's output, read back (-server +berth):\n%s", diff)
	}
}

// dropBookkeeping removes what a server records for its controllers.
func dropBookkeeping(object manifest.Object) {
	delete(object.GetAnnotations(), appsv1.DeprecatedTemplateGeneration)
	if job, ok := object.(*batchv1.Job); ok && !*job.Spec.ManualSelector {
		job.Spec.Selector = nil
		for _, label := range []string{batchv1.ControllerUidLabel, batchv1.JobNameLabel, "controller-uid", "job-name"} {
			delete(job.Labels, label)
			delete(job.Spec.Template.Labels, label)
		}
	}
}

func sameFields(t *testing.T, server server, sample sample) {
	_, err := server.send(t, "POST", sample.manifest, true)
	theirs := faultyFields(t, err)
	for _, problem := range problems(t, sample.manifest) {
		if !slices.ContainsFunc(theirs, func(path string) bool { return names(problem.Field, path) }) {
			t.Errorf("berth says %v\nthe server says %v", problem, err)
		}
	}
}

func refusedByBerthAlone(t *testing.T, server server, sample sample) {
	_, err := server.send(t, "POST", sample.manifest, true)
	must(t, err)
	for _, problem := range problems(t, sample.manifest) {
		if !strings.HasPrefix(problem.Cause, "not supported by berth: ") {
			t.Errorf("%v: Kubernetes accepts this, so the error must say that berth does not", problem)
		}
	}
}

func sameUpdate(t *testing.T, server server, sample sample) {
	name := fmt.Appendf(nil, "u%x", crc32.ChecksumIEEE([]byte(sample.name)))
	before, after := bytes.Replace(sample.manifest, []byte("NAME"), name, 1), bytes.Replace(sample.update, []byte("NAME"), name, 1)
	_, err := server.send(t, "POST", before, false)
	must(t, err)
	_, err = server.send(t, "PUT", after, true)
	ours := manifest.ValidateUpdate(read(t, before), read(t, after))
	if allowed := sample.verdict == "allowed"; allowed != (err == nil) || allowed != (len(ours) == 0) {
		t.Fatalf("want it %s\nberth says %v\nthe server says %v", sample.verdict, ours, err)
	}
	for _, fault := range ours {
		if !slices.ContainsFunc(faultyFields(t, err), func(path string) bool { return names(fault.Field, path) }) {
			t.Errorf("berth says %v\nthe server says %v", fault, err)
		}
	}
}
