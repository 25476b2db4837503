package joined_test

import "berth.io/berth/internal/model/podspec"

// No machine has 99% of its memory available.
func aNodeUnderPressureSaysSoRefusesAndEvicts(s *scene) {
	conditions := []string{"get", "node", s.b.Name, `--output=jsonpath={range .status.conditions[*]}{.type}={.status} {end}`}
	s.awaitOutput(conditions, "MemoryPressure=False", "DiskPressure=False")
	status := s.b.AwaitReady(s).Status
	if kept := status.Capacity.StorageEphemeral().Value() - status.Allocatable.StorageEphemeral().Value(); kept != 64<<20 {
		s.Errorf("the Node keeps %d bytes of disk from pods", kept)
	}
	s.b.Stop()
	s.b.Start("--min-free-memory=99%")
	defer func() {
		s.b.Stop()
		s.b.Start()
		s.awaitOutput(conditions, "MemoryPressure=False")
		s.b.AwaitReady(s)
	}()
	s.awaitOutput(conditions, "MemoryPressure=True", "DiskPressure=False", "Ready=True")

	s.pod("best-effort", s.b, "containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE']}]")
	refused := s.await("best-effort", podspec.Evicted)
	s.want(refused.Status.Message, "MemoryPressure")

	s.pod("burstable", s.b, `volumes: [{name: v, emptyDir: {medium: Memory}}],
  containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE'], resources: {requests: {memory: 1Mi}}, volumeMounts: [{name: v, mountPath: /v}]}]`)
	s.awaitReady("burstable")
	s.shell("burstable", "fallocate -l 101M /v/f")
	s.want(s.await("burstable", podspec.Evicted).Status.Message, "low on memory", "requests 1Mi")
	s.awaitOutput([]string{"describe", "pod", "burstable"}, "DisruptionTarget", "Warning  Evicted")
}
