package joined_test

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
)

func aPodThatDoesNotFitFails(s *scene) {
	node, err := s.API.Nodes.Get(s.Context(), s.a.Name)
	s.check(err)
	spec := fmt.Sprintf("resources: {requests: {cpu: %s}}, containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE']}]", node.Status.Allocatable.Cpu())
	s.pod("all", s.a, spec)
	s.awaitReady("all")
	s.pod("more", s.a, spec)
	refused := s.await("more", podspec.Ended)
	s.want(fmt.Sprint(refused.Status.Phase, " ", refused.Status.Reason, " ", refused.Status.Message), "Failed OutOfcpu the pod requests")

	// The scheduler gives away the space of a pod that was deleted by force, though it is still stopping.
	must(s.Kubectl("", "--namespace="+s.name, "delete", "pod", "all", "--force"))
	s.pod("next", s.a, spec)
	next := s.await("next", func(pod *corev1.Pod) bool { return podspec.Ready(pod) || podspec.Ended(pod) })
	s.want(string(next.Status.Phase), "Running")
}
