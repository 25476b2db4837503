package standalone

import (
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/sendpod"
	"berth.io/berth/internal/standalone/store"
)

func TestApplyingOverAnObjectKeepsOrReplacesIt(t *testing.T) {
	pod, evicted := one[*corev1.Pod](t, podText("p")), one[*corev1.Pod](t, podText("p"))
	pod.Status.Phase, evicted.Status = corev1.PodRunning, corev1.PodStatus{Phase: corev1.PodFailed, Reason: podspec.ReasonEvicted}
	bound := one[*corev1.PersistentVolumeClaim](t, claimText("c"))
	bound.Spec.VolumeName, bound.Spec.StorageClassName, bound.Status.Phase = "pvc-1", new("fast"), corev1.ClaimBound
	for name, c := range map[string]struct {
		old        manifest.Object
		text, want string
	}{
		"the same pod":        {pod, podText("p"), unchanged},
		"a new label":         {pod, strings.Replace(podText("p"), "name: p", "name: p, labels: {a: b}", 1), configured},
		"a new spec":          {pod, podText("p", "hostname: other"), replaced},
		"an evicted pod":      {evicted, podText("p"), replaced},
		"a bound claim":       {bound, claimText("c"), unchanged},
		"a claim's new size":  {bound, strings.Replace(claimText("c"), "1Mi", "2Mi", 1), configured},
		"nothing of its name": {nil, podText("p"), created},
	} {
		next, got := merge(c.old, parse(t, c.text)[0])
		if kept := c.old != nil && next.GetUID() == c.old.GetUID(); got != c.want || kept != (got == unchanged || got == configured) {
			t.Errorf("%s is %s, want %s; it keeps its UID: %t", name, got, c.want, kept)
		}
		if claim, ok := next.(*corev1.PersistentVolumeClaim); ok && (claim.Spec.VolumeName != "pvc-1" || claim.Status.Phase != corev1.ClaimBound) {
			t.Errorf("%s has lost its binding", name)
		}
	}
}

func TestAdmitRefusesWhatCannotStandBesideTheStore(t *testing.T) {
	stored := parse(t, workloadText("Deployment", "web", 1)+podText("db-0")+claimText("bound")+claimText("going")+claimText("unbound")).Objects()
	stored.At(claimKey("bound")).(*corev1.PersistentVolumeClaim).Spec.VolumeName = "pvc-1"
	markForErasure(stored, stored.At(claimKey("going")))
	asFilesystem := func(name string) string { return strings.Replace(claimText(name), "Block", "Filesystem", 1) }
	for text, want := range map[string]string{
		podText("web-0"):                      "a pod of the same name",
		podText("web-site"):                   "",
		workloadText("StatefulSet", "db", 1):  "a pod of the same name",
		workloadText("StatefulSet", "web", 1): "a pod of the same name",
		workloadText("Deployment", "x", 251):  "at most 250 pods",
		podText("p", usingClaim("absent")):    "does not exist",
		claimText("going"):                    "is being erased",
		asFilesystem("bound"):                 "spec",
		asFilesystem("unbound"):               "",
	} {
		set, err := manifest.Parse("test.yaml", []byte(text))
		check(t, err)
		if err := (Machine{}).Validate(set, stored); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%sgives %v, want %q", text, err, want)
		}
	}
}

func TestOnlyItsOwnSendPodSourceOrTheOperatorTouchesAnObject(t *testing.T) {
	for _, c := range []struct {
		owner, source string
		allowed       bool
	}{
		{"SendPod:a", "SendPod:a", true}, {"SendPod:a", "", true}, {"file:/a", "file:/b", true}, {"", "file:/a", true},
		{"SendPod:a", "SendPod:b", false}, {"SendPod:a", "file:/a", false}, {"", "SendPod:a", false},
	} {
		pod := one[*corev1.Pod](t, podText("p"))
		pod.Annotations = map[string]string{sourceAnnotation: c.owner}
		if err := checkOwner(pod, c.source); errors.Is(err, sendpod.ErrNotOwner) == c.allowed {
			t.Errorf("%+v gives %v", c, err)
		}
	}
}

func TestACopyThatCannotFitIsRefusedWithItsWholeApply(t *testing.T) {
	n, _ := runNode(t, t.TempDir())
	check(t, applyText(t, n, immediateClass+claimText("db")))
	wantError(t, applyText(t, n, podText("p")+claimText("small", cloneOf("db"))+strings.Replace(claimText("huge", cloneOf("db")), "1Mi", "500Ti", 1)), "missing")
	wantStored(t, n, keyOf("Pod", "p"), false)
	wantStored(t, n, claimKey("small"), false)
	wantVolumes(t, n, "db")
}

func TestAClaimIsErasedOnlyWhenAskedAndUnused(t *testing.T) {
	n, _ := runNode(t, t.TempDir())
	check(t, applyText(t, n, claimText("db")+claimText("idle")+podText("p", usingClaim("db"))))
	wantVolumes(t, n, "db") // The default class waits for a pod.
	wantError(t, eraseKeys(t, n, claimKey("db")), "pod p uses claim db")

	pod, _ := store.Get[*corev1.Pod](n.store.Snapshot(), "default", "p")
	outcomes, _, err := n.unstore(t.Context(), routes.Deletion{Keys: []manifest.Key{keyOf("Pod", "p"), claimKey("db")}})
	if check(t, err); !strings.HasPrefix(outcomes[1].Done, "kept") {
		t.Errorf("without Erase, the outcomes are %v", outcomes)
	}
	wantError(t, eraseKeys(t, n, claimKey("db")), "pod p uses claim db") // It has yet to leave.
	n.cluster.PodRemoved(pod)
	check(t, eraseKeys(t, n, claimKey("db")))
	wantVolumes(t, n)
}
