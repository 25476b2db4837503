package dra_test

import (
	"os"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func anImmediateClaimKeepsItsDataWhileItsPodFitsOnlyElsewhere(s *scene) {
	note := func(pod *corev1.Pod) string {
		s.awaitPrepare(pod, "")
		return filepath.Join(s.edits(pod)[0].Mounts[0].HostPath, "note")
	}
	cordon := func(value string) {
		must(s.admin.CoreV1().Nodes().Patch(s.ctx, nodeName, types.MergePatchType, []byte(`{"spec": {"unschedulable": `+value+`}}`), metav1.PatchOptions{}))
	}
	awaitReservations := func(name string, count int) {
		s.eventually(func() error {
			status := s.read(name).Status
			return want(status.Allocation != nil && len(status.ReservedFor) == count, "claim %s has %+v, want %d reservations", name, status, count)
		})
	}
	s.claim("controlled", anyDisk+with("mountPath: /data"), immediate)
	awaitReservations("controlled", 1)
	s.controller.Stop()
	s.claim("scheduled", anyDisk+with("mountPath: /data"), immediate)
	names := []string{"controlled", "scheduled"}
	var pods []*corev1.Pod
	for i, name := range names {
		pods = append(pods, s.pod(name))
		s.check(os.WriteFile(note(pods[i]), []byte(name), 0o600))
	}
	s.startController("")
	for _, pod := range pods {
		awaitReservations(pod.Name, 2)
		s.remove(pod)
		awaitReservations(pod.Name, 1)
	}

	cordon("true")
	away := map[string]string{"place": "elsewhere"}
	elsewhere := must(s.api.Nodes.Create(s.ctx, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "elsewhere", Labels: away}, Status: must(s.api.Nodes.Get(s.ctx, nodeName)).Status,
	}))
	// Once this is bound, the scheduler has seen the new node, and the cordon before it.
	scout := s.pod("scout", func(pod *corev1.Pod) {
		pod.Spec.NodeSelector, pod.Spec.ResourceClaims, pod.Spec.Containers[0].Resources.Claims = away, nil, nil
	})
	s.awaitEvent(scout.Name, "to elsewhere")
	s.check(s.api.Pods.ForceDelete(s.ctx, scout))
	for i, name := range names {
		pods[i] = s.pod(name)
		s.awaitEvent(name, "resourceclaim not available on the node")
	}
	s.check(s.api.Nodes.Delete(s.ctx, elsewhere))
	cordon("false")
	for _, pod := range pods {
		if got := must(os.ReadFile(note(pod))); string(got) != pod.Name {
			s.Errorf("the disk of %s holds %q", pod.Name, got)
		}
		s.remove(pod)
	}

	// Whoever clears the annotation and the allocation, the data stays until the claim goes.
	awaitReservations("controlled", 1)
	s.controller.Stop()
	defer s.startController("")
	claim := s.read("controlled")
	claim.Annotations = nil
	claim = must(s.api.ResourceClaims.Update(s.ctx, claim))
	claim.Status = resourceapi.ResourceClaimStatus{}
	must(s.api.ResourceClaims.UpdateStatus(s.ctx, claim))
	s.agent.Stop()
	s.startAgent()
	s.awaitOutput("resourceclaim/controlled", "who")
	time.Sleep(3 * time.Second) // A starting agent looks at its idle claims at once.
	s.awaitOutput("resourceclaim/controlled", "who")
}
