package joined_test

// aRestrictedSidecarSharesItsFUSEMount uses the CSIDriver that the chart installs.
func aRestrictedSidecarSharesItsFUSEMount(s *scene) {
	s.kubectl("label", "namespace", s.name, "pod-security.kubernetes.io/enforce=restricted")
	const common = `IMAGE, securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}},
  volumeMounts: [{name: data, mountPath: /data, mountPropagation: HostToContainer}]`
	s.pod("p", s.a, `securityContext: {runAsUser: 1000, runAsNonRoot: true, fsGroup: 2000, seccompProfile: {type: RuntimeDefault}},
  volumes: [{name: data, csi: {driver: fuse.berth.io}}], containers: [{name: app, command: [sh, -c, 'IDLE'], `+common+`}],
  initContainers: [{name: fuse, restartPolicy: Always, resources: {limits: {berth.io/fuse: 1}}, `+common+`,
    command: [sh, -ec, 'mkdir /tmp/source; echo shared > /tmp/source/file; exec bindfs -f /tmp/source /data/mnt']}]`)
	s.awaitReady("p")
	s.awaitOutput([]string{"exec", "p", "--container=app", "--", "cat", "/data/mnt/file"}, "shared")
	s.want(string(must(s.a.Berth("who").Output())), s.name, "/data/mnt (Answering)")
}
