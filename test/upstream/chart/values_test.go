package chart_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/testbed"
)

// everything changes each value that reaches a workload.
const everything = `
image: localhost:5000/berth:1@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
imagePullPolicy: Always
imagePullSecrets: [{name: registry}]
kubeletDir: /var/lib/k0s/kubelet/
capacityTracking: false
drainWebhook: true
snapshots: {install: true}
fuse: 165592
deviceDomain: example.com
devices: [{name: kvm, groups: [{count: 100, paths: [{path: /dev/kvm}]}]}]
pools:
  - {name: one, spec: {file: {directory: "/mnt/a b #c"}}}
  - {name: two, spec: {file: {directory: /srv/berth/pool}}}
  - {name: three, spec: {file: {directory: /mnt/pools/three/}}}
  - {name: disks, spec: {disks: {type: NVMe}, whole: {}}}
storageClasses: [{name: one, pool: one, fsType: xfs, onDrain: Move, mountOptions: [noatime], parameters: {encrypted: "true"}}]
agent:
  root: /srv/berth
  directories: [/mnt/pools, /mnt/pools/, /mnt/pools-2, /dev/shm/x]
  port: 19808
  maxUnavailable: 10%
  extraArgs: [--silence=5m, -v]
  resources: {limits: {memory: 1Gi}}
  priorityClassName: ""
  nodeSelector: {storage: "yes"}
  tolerations: []
  podAnnotations: {prometheus.io/scrape: "true"}
controller: {replicas: 3, qps: 400, extraArgs: [-v], nodeSelector: {a: b}, tolerations: [{key: a, operator: Exists}]}
scheduler: {replicas: 1, strategy: Pack, qps: 400, extraArgs: [-v=2], podAnnotations: {a: b}}
`

func TestTheServerAndTheProgramsAcceptWhatTheValuesGive(t *testing.T) {
	c := startCluster(t)
	c.namespace(t, "restricted", "restricted")
	c.apply(t, "{apiVersion: v1, kind: ServiceAccount, metadata: {name: default, namespace: restricted}}")
	for _, test := range []struct {
		name, values string
		// directories are the host's that the agent sees, beyond those of the system.
		directories []string
		deployments int
		notes       string
	}{
		{"defaults", "", []string{"/var/lib/berth", "/var/lib/kubelet"}, 2, "The values have no pools"},
		{"everything", everything, []string{"/srv/berth", "/var/lib/k0s/kubelet", "/mnt/a b #c", "/mnt/pools", "/mnt/pools-2", "/var/lib/kubelet/device-plugins"}, 2, "Capacity tracking is off"},
		{"the least", "fuse: 0\nscheduler: {enabled: false}", []string{"/var/lib/berth", "/var/lib/kubelet"}, 1, "no storageClasses"},
		{"kind", readExample("kind/values.yaml"), []string{"/var/lib/berth", "/var/lib/kubelet"}, 2, "schedulerName"},
	} {
		t.Run(test.name, func(t *testing.T) {
			check(t, lacking(c.install(t, test.values), test.notes))
			agent := c.agent(t)
			c.admits(t, installation, agent)
			programsAccept(t, agent)
			if got := directories(t, agent); len(agent.Containers) != 1 || !slices.Equal(got, test.directories) {
				t.Errorf("the agent has %d containers and sees %q, want one that sees %q", len(agent.Containers), got, test.directories)
			}
			deployments := c.deployments(t)
			if len(deployments) != test.deployments {
				t.Errorf("there are %d deployments, want %d", len(deployments), test.deployments)
			}
			for _, deployment := range deployments {
				spec := deployment.Spec.Template.Spec
				c.admits(t, installation, spec)
				programsAccept(t, spec)
				spec.ServiceAccountName, spec.DeprecatedServiceAccount = "", ""
				c.admits(t, "restricted", spec)
			}
		})
	}
	c.apply(t, readExample("kind/statefulset.yaml"))
}

func (c *cluster) admits(t *testing.T, namespace string, spec corev1.PodSpec) {
	t.Helper()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "trial"}, Spec: spec}
	_, err := c.CoreV1().Pods(namespace).Create(t.Context(), pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	check(t, err)
}

// programsAccept relies on each program's parsing of all that comes before --help.
func programsAccept(t *testing.T, spec corev1.PodSpec) {
	t.Helper()
	for _, container := range spec.Containers {
		name := container.Command[0]
		if !strings.HasPrefix(name, "berth") {
			name = "tools/" + name
		}
		refuses := func(extra ...string) (bool, []byte) {
			out, err := exec.Command(testbed.Built(t, name), slices.Concat(container.Command[1:], container.Args, extra)...).CombinedOutput()
			return err != nil, out
		}
		if refused, out := refuses("--help"); refused {
			t.Errorf("%s refuses %q:\n%s", name, container.Args, out)
		}
		if refused, _ := refuses("--no-such-flag", "--help"); !refused {
			t.Errorf("%s accepts any flag, so this test proves nothing", name)
		}
	}
}

// directories also checks that each of the host's is at its own path.
func directories(t *testing.T, spec corev1.PodSpec) (paths []string) {
	system := []string{"/dev", "/sys/fs/cgroup", "/lib/modules", "/run/lock/lvm", "/var/run/cdi"}
	for _, volume := range spec.Volumes {
		if volume.HostPath == nil {
			continue
		}
		path := volume.HostPath.Path
		if !slices.ContainsFunc(spec.Containers[0].VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume.Name && m.MountPath == path }) {
			t.Errorf("the agent does not have %s at that path", path)
		}
		if !slices.Contains(system, path) {
			paths = append(paths, path)
		}
	}
	return paths
}

func TestBadValuesAreRefusedByName(t *testing.T) {
	for values, want := range map[string]string{
		`image: ""`:                                         "image is not set",
		`image: "a b"`:                                      "/image",
		`kubletDir: /k`:                                     "kubletDir",
		`kubeletDir: var/lib/kubelet`:                       "/kubeletDir",
		`kubeletDir: /var/lib/berth/kubelet`:                "one within the other",
		`agent: {root: /var/lib/kubelet/}`:                  "one within the other",
		`agent: {root: /}`:                                  "/agent/root",
		`agent: {root: /var/..}`:                            "/agent/root",
		`agent: {root: /srv/$(NODE_NAME)}`:                  "/agent/root",
		`agent: {directories: [/.]}`:                        "/agent/directories/0",
		`agent: {port: 65536}`:                              "/agent/port",
		`agent: {maxUnavailable: 0}`:                        "/agent/maxUnavailable",
		`fuse: -1`:                                          "/fuse",
		`fuse: 165593`:                                      "/fuse",
		`capacityTracking: "no"`:                            "/capacityTracking",
		`devices: [{name: kvm}]`:                            "groups",
		`scheduler: {strategy: spread}`:                     "/scheduler/strategy",
		`controller: {qps: 0}`:                              "/controller/qps",
		`pools: [{name: Fast, spec: {}}]`:                   "/pools/0/name",
		`pools: [{name: a, spec: {file: {directory: d}}}]`:  "/pools/0/spec/file/directory",
		`storageClasses: [{name: a}]`:                       "pool",
		`storageClasses: [{name: a, pool: a, fsType: zfs}]`: "/storageClasses/0/fsType",
		`storageClasses: [{name: a, pool: a, parameters: {pool: b}}]`:                      "beside parameters",
		`storageClasses: [{name: a, pool: a, onDrain: move}]`:                              "/storageClasses/0/onDrain",
		`storageClasses: [{name: a, pool: a, onDrain: Move}]`:                              "needs drainWebhook",
		`storageClasses: [{name: a, pool: a, parameters: {onDrain: Move}}]`:                "needs drainWebhook",
		`storageClasses: [{name: a, pool: a, onDrain: Stay, parameters: {onDrain: Move}}]`: "both",
		`snapshotClasses: [{name: a, pool: A}]`:                                            "/snapshotClasses/0/pool",
	} {
		if out, err := helm(t, values, "template"); err == nil || !strings.Contains(out, want) {
			t.Errorf("%s: got %v, want a refusal that names %q", values, err, want)
		}
	}
}

func TestTheChartFollowsTheServersVersion(t *testing.T) {
	for version, want := range map[string]string{
		"1.33.9":            "needs Kubernetes 1.34",
		"v1.34.3+k3s1":      "--emulated-version=1.34\n",
		"v1.36.0-eks-a1b2c": "--emulated-version=1.36\n",
		"1.37.2":            "--authentication-skip-lookup\n          ports:",
	} {
		out, _ := helm(t, "", "template", "--show-only=templates/scheduler.yaml", "--kube-version="+version)
		if err := lacking(out, want); err != nil {
			t.Errorf("%s: %v", version, err)
		}
	}
}

func TestASnapshotClassIsMadeOnceTheClusterServesItsKind(t *testing.T) {
	const values = "snapshots: {install: true}\nsnapshotClasses: [{name: disks, pool: files}]"
	const class = "driver: csi.berth.io\ndeletionPolicy: \"Delete\"\nparameters:\n  pool: \"files\""
	for served, want := range map[string]bool{"v1": false, "snapshot.storage.k8s.io/v1": true} {
		if out, err := helm(t, values, "template", "--api-versions="+served); err != nil || strings.Contains(out, class) != want {
			t.Errorf("with %s, whether the class is made should be %v: %v", served, want, err)
		}
	}
	out, err := helm(t, values, "template", "--api-versions=snapshot.storage.k8s.io/v1,groupsnapshot.storage.k8s.io/v1")
	if err != nil || strings.Count(out, class) != 2 || !strings.Contains(out, "\nkind: VolumeGroupSnapshotClass") {
		t.Errorf("where groups are served too, they have no class: %v", err)
	}
}
