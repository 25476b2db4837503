package joined_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/test/upstream/joined"
)

func podsRunOnWithoutTheAPIServer(s *scene) {
	s.filePool()
	s.apply(`{apiVersion: v1, kind: Secret, metadata: {name: key}, stringData: {word: sesame}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {storageClassName: SCENE, accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: db}, spec: {nodeSelector: {kubernetes.io/hostname: node-a},
  containers: [{name: c, IMAGE, envFrom: [{secretRef: {name: key}}, {configMapRef: {name: absent, optional: true}}], resources: {limits: {berth.io/fuse: 1}},
    volumeMounts: [{name: data, mountPath: /data}, {name: host, mountPath: /host}],
    command: [sh, -c, 'echo $word >> /data/runs; cp /data/runs /host/db; IDLE']}],
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: host, hostPath: {path: ` + s.a.Dir + `}}]}}`)
	s.pod("once", s.a, `restartPolicy: Never, volumes: [{name: host, hostPath: {path: `+s.a.Dir+`}}], containers: [{name: c, IMAGE,
  volumeMounts: [{name: host, mountPath: /host}], command: [sh, -c, 'echo ran >> /host/once; IDLE']}]`)
	s.pod("doomed", s.a, `containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE']}]`)
	s.awaitReady("db")
	s.awaitReady("once")
	doomed := s.awaitReady("doomed")
	s.awaitFile(s.a, "db", "sesame\n")

	repair := s.a.Cut(s)
	defer repair()
	s.check(s.API.Pods.ForceDelete(s.Context(), doomed))
	s.a.Kill()
	s.a.Start()
	s.awaitLog(s.a, `running the pods that this node had" pods=3`)
	if status := s.a.Stop(); status != 0 {
		s.Errorf("berth ended with %d:\n%s", status, s.a.Log())
	}
	s.awaitFile(s.a, "db", "sesame\n")
	s.a.Start()
	s.awaitFile(s.a, "db", "sesame\nsesame\n")

	repair()
	s.await("db", func(pod *corev1.Pod) bool {
		return podspec.Ready(pod) && pod.Status.ContainerStatuses[0].RestartCount == 1
	})
	s.await("once", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodFailed })
	s.awaitFile(s.a, "once", "ran\n")
	s.a.AwaitReady(s)
	s.kubectl("delete", "pods", "--all")
	s.eventually(func() error {
		if kept := must(filepath.Glob(filepath.Join(s.a.KubeletDir(), "cluster", "[pst]*", "*", "*"))); len(kept) > 0 {
			return fmt.Errorf("the node keeps %q", kept)
		}
		return nil
	})
}

func podsWhoseCopiesAreLostWaitForTheAPIServer(s *scene) {
	kept, replaced := s.witness(s.b, "kept", corev1.RestartPolicyAlways), s.witness(s.b, "replaced", corev1.RestartPolicyAlways)
	repair := s.startWithoutCopies(kept, replaced)
	defer repair()
	s.check(s.API.Pods.ForceDelete(s.Context(), replaced))
	s.pod("replaced", s.b, witnessSpec(s.b, "replaced", corev1.RestartPolicyAlways))
	time.Sleep(3 * time.Second) // The first clean-up follows at once.
	s.awaitFile(s.b, s.name+"replaced", "started 1\n")

	repair()
	s.awaitFile(s.b, s.name+"replaced", "started 1\nstopped\nstarted 1\n")
	s.awaitOutput([]string{"exec", "kept", "--", "cat", "/v/runs"}, "ran")
	s.awaitFile(s.b, s.name+"kept", "started 1\n")
}

func podsWhoseCopiesAreLostStopWithTheNode(s *scene) {
	kept, once := s.witness(s.b, "kept", corev1.RestartPolicyAlways), s.witness(s.b, "once", corev1.RestartPolicyNever)
	bare := s.witness(s.b, "bare", corev1.RestartPolicyAlways)
	s.check(os.Remove(filepath.Join(s.b.KubeletDir(), "pods", string(bare.UID), "pod.json")))
	bareOnce, bareAgain := s.witness(s.b, "bare-once", corev1.RestartPolicyNever), s.witness(s.b, "bare-again", corev1.RestartPolicyOnFailure)
	for _, pod := range []*corev1.Pod{bareOnce, bareAgain} {
		s.check(os.Remove(filepath.Join(s.b.KubeletDir(), "pods", string(pod.UID), "pod.json")))
	}
	repair := s.startWithoutCopies(kept, once, bare, bareOnce, bareAgain)
	defer repair()
	if status := s.b.Stop(); status != 0 {
		s.Errorf("berth ended with %d:\n%s", status, s.b.Log())
	}

	repair()
	s.b.Start()
	s.awaitFile(s.b, s.name+"kept", "started 1\nstopped\nstarted 2\n")
	s.awaitFile(s.b, s.name+"bare", "started 1\nstopped\nstarted 2\n")
	for _, name := range []string{"once", "bare-once"} {
		if phase := s.await(name, podspec.Ended).Status.Phase; phase != corev1.PodFailed {
			s.Errorf("pod %s was stopped before its work was done, and has %s", name, phase)
		}
	}
	s.awaitFile(s.b, s.name+"bare-again", "started 1\nstopped\nstarted 2\n")
	s.awaitFile(s.b, s.name+"once", "started 1\nstopped\n")
	s.b.AwaitReady(s)
}

func aNodeThatIsStoppedAsItJoinsStopsThePodsThatItFound(s *scene) {
	// One has a directory of static pods.
	for _, node := range []*joined.Node{s.a, s.b} {
		s.witness(node, node.Name, corev1.RestartPolicyAlways)
		node.Kill()
		repair := node.Stall(s)
		defer repair()
		node.Start()
		s.eventually(func() error {
			if len(must(node.Command("ss", "--no-header", "--tcp", "state", "syn-sent").Output())) == 0 {
				return errors.New("the node is not calling the API server")
			}
			return nil
		})
		if status := node.Stop(); status != 0 {
			s.Errorf("berth ended with %d:\n%s", status, node.Log())
		}
		repair()
		node.Start()
		s.awaitFile(node, s.name+node.Name, "started 1\nstopped\nstarted 2\n")
		node.AwaitReady(s)
	}
}

// witness runs a pod that notes its starts and stops in a file of the node's.
// It counts its starts in an emptyDir, and takes a second to stop, with status 0.
func (s *scene) witness(node *joined.Node, name string, policy corev1.RestartPolicy) *corev1.Pod {
	s.Helper()
	s.pod(name, node, witnessSpec(node, name, policy))
	s.awaitFile(node, s.name+name, "started 1\n")
	return s.awaitReady(name)
}

func witnessSpec(node *joined.Node, name string, policy corev1.RestartPolicy) string {
	return fmt.Sprintf(`restartPolicy: %s, volumes: [{name: v, emptyDir: {}}, {name: host, hostPath: {path: %s}}],
  containers: [{name: c, IMAGE, volumeMounts: [{name: v, mountPath: /v}, {name: host, mountPath: /host}], command: [sh, -c,
    'exec >> /host/SCENE%s; trap "sleep 1; echo stopped; exit 0" TERM; echo ran >> /v/runs; echo started $(wc -l < /v/runs); sleep 1d & wait']}]`,
		policy, node.Dir, name)
}

// startWithoutCopies restarts node b as after a crash, cut off and with no copy of its pods.
func (s *scene) startWithoutCopies(pods ...*corev1.Pod) (repair func()) {
	s.Helper()
	s.b.Kill()
	for _, pod := range pods {
		s.check(os.Remove(filepath.Join(s.b.KubeletDir(), "cluster", "pods", "_", string(pod.UID))))
	}
	repair = s.b.Cut(s)
	s.b.Start()
	s.awaitLog(s.b, `running the pods that this node had" pods=0`)
	return repair
}

func (s *scene) awaitFile(node *joined.Node, name, want string) {
	s.Helper()
	s.eventually(func() error {
		if got, _ := os.ReadFile(filepath.Join(node.Dir, name)); string(got) != want {
			return fmt.Errorf("%s holds %q, want %q", name, got, want)
		}
		return nil
	})
}
