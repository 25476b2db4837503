package joined_test

import (
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
)

func aPodIsTurnedAwayUnderKubernetesReasons(s *scene) {
	const container = `containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE']}]`
	s.pod("windows", s.a, `os: {name: windows}, `+container)
	s.pod("unsafe", s.a, `securityContext: {sysctls: [{name: net.core.somaxconn, value: "77"}]}, `+container)
	s.pod("allowed", s.b, `securityContext: {sysctls: [{name: net.core.somaxconn, value: "77"}]}, `+container)
	s.pod("root", s.a, `securityContext: {runAsNonRoot: true}, `+container)
	s.pod("portable", s.a, `hostnameOverride: mail.example, securityContext: {seLinuxOptions: {type: spc_t, level: "s0:c1,c2"}, windowsOptions: {runAsUserName: me}}, `+container)

	s.want(s.await("windows", podspec.Ended).Status.Reason, "PodOSNotSupported")
	status := s.await("unsafe", podspec.Ended).Status
	s.want(status.Reason+status.Message, "SysctlForbidden", "net.core.somaxconn")
	s.awaitReady("allowed")
	s.want(s.shell("allowed", "cat /proc/sys/net/core/somaxconn"), "77")
	s.awaitOutput([]string{"get", "events", "--field-selector=involvedObject.name=root,reason=Failed"}, "runAsNonRoot")
	s.awaitOutput([]string{"get", "events", "--field-selector=involvedObject.name=allowed,reason=MissingClusterDNS"}, "--cluster-dns")
	s.awaitReady("portable")
	s.want(s.shell("portable", "hostname"), "mail.example")
}

func aRuleRestartsAllOfAPodsContainersInPlace(s *scene) {
	const mount = `IMAGE, volumeMounts: [{name: v, mountPath: /v}]`
	// It goes through the scheduler, which asks that the node declare the feature.
	s.apply(`{apiVersion: v1, kind: Pod, metadata: {name: rounds}, spec: {restartPolicy: Never, volumes: [{name: v, emptyDir: {}}],
  initContainers: [{name: init, ` + mount + `, command: [sh, -c, 'hostname -i >> /v/addresses']}],
  containers: [{name: bystander, ` + mount + `, command: [sh, -c, 'trap exit TERM; touch /v/trapped; sleep 1d & wait']},
    {name: cause, ` + mount + `, command: [sh, -c, 'until [ -e /v/trapped ]; do sleep 0.1; done; mkdir /v/once && exit 42; IDLE'],
      restartPolicy: Never, restartPolicyRules: [{action: RestartAllContainers, exitCodes: {operator: In, values: [42]}}]}]}}`)
	pod := s.await("rounds", func(pod *corev1.Pod) bool {
		return podspec.Ready(pod) && pod.Status.ContainerStatuses[1].RestartCount > 0
	})
	for _, c := range podspec.ContainerStatuses(pod) {
		if c.RestartCount != 1 {
			s.Errorf("%s was restarted %d times", c.Name, c.RestartCount)
		}
	}
	if got := s.shell("rounds", "cat /v/addresses"); got != pod.Status.PodIP+"\n"+pod.Status.PodIP {
		s.Errorf("the init container had the addresses %q, and the pod has %s", got, pod.Status.PodIP)
	}
}

func aPodRunsUnderItsRuntimeClass(s *scene) {
	const container = `containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE']}]`
	s.apply(`{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: usual}, handler: crun}
---
{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: sandboxed}, handler: absent}
---
{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: heavy}, handler: crun, overhead: {podFixed: {cpu: 9999}}}`)
	for _, class := range []string{"usual", "sandboxed", "heavy"} {
		s.pod(class, s.a, `runtimeClassName: `+class+`, `+container)
	}
	s.awaitReady("usual")
	status := s.await("sandboxed", func(pod *corev1.Pod) bool { return pod.Status.Reason == "FailedCreatePodSandBox" }).Status
	s.want(string(status.Phase)+status.Message, "Pending", "runtime handler absent")
	s.want(s.await("heavy", podspec.Ended).Status.Reason, "OutOfcpu")
}

func aRefusedPodOfAControllerWaitsAndIsNotReplaced(s *scene) {
	workload := func(name, spec string) {
		s.apply(`{apiVersion: apps/v1, kind: ReplicaSet, metadata: {name: ` + name + `}, spec: {selector: {matchLabels: {app: ` + name + `}},
  template: {metadata: {labels: {app: ` + name + `}}, spec: {` + spec + `}}}}`)
	}
	workload("unsupported", `hostPID: true, nodeSelector: {rack: one}, containers: [{name: c, IMAGE}]`)
	workload("unsafe", `nodeSelector: {rack: one}, securityContext: {sysctls: [{name: net.core.somaxconn, value: "77"}]}, containers: [{name: c, IMAGE}]`)
	workload("large", `nodeName: node-a, containers: [{name: c, IMAGE, resources: {requests: {cpu: 9999}}}]`)
	for name, reason := range map[string]string{"unsupported": "UnsupportedField", "unsafe": "SysctlForbidden", "large": "OutOfcpu"} {
		list := []string{"get", "pods", "--selector=app=" + name, "--output=jsonpath=[{.items[*].status.phase} {.items[*].status.reason}]"}
		s.awaitOutput(list, "[Pending "+reason+"]")
	}
}
