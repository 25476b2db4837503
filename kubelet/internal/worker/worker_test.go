package worker_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/testbed/stubnode"
	"berth.io/berth/kubelet/internal/worker"
)

const (
	database = "containers: [{name: db}]"
	job      = "restartPolicy: Never, containers: [{name: db}]"
)

type node struct {
	*stubnode.Node
	t *testing.T
}

func newNode(t *testing.T) node {
	t.Parallel()
	return node{stubnode.New(t), t}
}

func (n node) start(spec string) *stubnode.Worker { return n.Start(stubnode.Pod(n.t, "p", spec)) }

func (n node) running(spec string) *stubnode.Worker {
	n.t.Helper()
	w := n.start(spec)
	w.Await(stubnode.Ready)
	return w
}

func (n node) wantHistory(want ...string) {
	n.t.Helper()
	testbed.WantEqual(n.t, "the runtime's history", n.Stub.History(), want)
}

func (n node) hasFiles() bool {
	_, err := os.Stat(n.Volumes.PodDir("p"))
	return err == nil
}

func (n node) await(what string, done func() bool) {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		if !done() {
			return fmt.Errorf("still waiting for %s, after %q", what, n.Stub.History())
		}
		return nil
	})
}

func ended(s corev1.PodStatus) bool {
	return s.Phase == corev1.PodSucceeded || s.Phase == corev1.PodFailed
}

func waiting(reason string) func(corev1.PodStatus) bool {
	return func(s corev1.PodStatus) bool {
		return slices.ContainsFunc(s.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.State.Waiting != nil && c.State.Waiting.Reason == reason })
	}
}

func restarted(s corev1.PodStatus) bool {
	return stubnode.Ready(s) && s.ContainerStatuses[0].RestartCount == 1
}

func wantFailed(t *testing.T, w *stubnode.Worker, reason string) corev1.PodStatus {
	t.Helper()
	s := w.Await(ended)
	if s.Phase != corev1.PodFailed || s.Reason != reason {
		t.Errorf("the pod is %s (%s: %s), want Failed (%s)", s.Phase, s.Reason, s.Message, reason)
	}
	return s
}

func TestContainersStartAndStopInKubernetesOrderAndLeaveNothing(t *testing.T) {
	n := newNode(t)
	w := n.start(`initContainers: [{name: proxy, restartPolicy: Always}, {name: migrate}],
		containers: [{name: db, lifecycle: {postStart: {exec: {command: [warm]}}, preStop: {exec: {command: [flush]}}}}]`)
	n.await("the init container", func() bool { return slices.Contains(n.Stub.History(), "start migrate") })
	n.wantHistory("start proxy", "start migrate")
	n.Stub.Exit("migrate", 0)
	w.Await(stubnode.Ready)
	if w.Remove(); !w.Wait() {
		t.Error("the pod was not removed")
	}
	n.wantHistory("start proxy", "start migrate", "start db", "exec warm", "exec flush", "stop db", "stop proxy")
	logs, _ := os.ReadDir(n.LogRoot())
	if sandboxes, containers := n.Stub.Holds(); sandboxes+containers+len(logs) > 0 || n.hasFiles() || w.Admitted() {
		t.Errorf("left: %d sandboxes, %d containers, the logs %v, files: %t, its requests: %t", sandboxes, containers, logs, n.hasFiles(), w.Admitted())
	}
}

func TestAnExitEndsThePodOrRestartsTheContainerAsItsPolicySays(t *testing.T) {
	for _, c := range []struct {
		policy string
		code   int32
		want   corev1.PodPhase
	}{
		{"Never", 0, corev1.PodSucceeded}, {"Never", 3, corev1.PodFailed},
		{"OnFailure", 0, corev1.PodSucceeded}, {"OnFailure", 3, corev1.PodRunning}, {"Always", 0, corev1.PodRunning},
	} {
		t.Run(fmt.Sprint(c.policy, c.code), func(t *testing.T) {
			n := newNode(t)
			w := n.running("restartPolicy: " + c.policy + ", " + database)
			n.Stub.Exit("db", c.code)
			s := w.Await(func(s corev1.PodStatus) bool { return ended(s) || restarted(s) })
			last := s.ContainerStatuses[0].LastTerminationState.Terminated
			if ended(s) {
				last = s.ContainerStatuses[0].State.Terminated
				n.await("the pod to give up its place", w.Released)
			}
			if s.Phase != c.want || last.ExitCode != c.code || n.hasFiles() == ended(s) {
				t.Errorf("the pod is %s after %v, and has files: %t", s.Phase, last, n.hasFiles())
			}
		})
	}
}

func TestASecondCrashBacksOffUntilTheImageChanges(t *testing.T) {
	n := newNode(t)
	w := n.running(database)
	n.Stub.Exit("db", 1)
	w.Await(restarted)
	n.Stub.Exit("db", 1)
	w.Await(waiting("CrashLoopBackOff"))
	w.Update(stubnode.Pod(t, "p", "containers: [{name: db, image: 'fixed:2'}]"))
	w.Await(stubnode.Ready)
	n.wantHistory("start db", "start db", "pull fixed:2", "start db")
	if _, containers := n.Stub.Holds(); containers != 2 {
		t.Errorf("%d runs are kept, want the last two", containers)
	}
}

func TestAFailedHookOrLivenessProbeRestartsTheContainer(t *testing.T) {
	for _, field := range []string{"lifecycle: {postStart: {exec: {command: ['false']}}}", "livenessProbe: {failureThreshold: 1, exec: {command: ['false']}}"} {
		t.Run(field[:9], func(t *testing.T) {
			n := newNode(t)
			n.start("containers: [{name: db, " + field + "}]")
			n.await("the restart", func() bool { return len(n.Stub.History()) >= 4 })
			testbed.WantEqual(t, "the runtime's history", n.Stub.History()[:4], []string{"start db", "exec false", "stop db", "start db"})
		})
	}
}

func TestAJobThatExitsCleanlyOnItsStopSignalHasNotSucceeded(t *testing.T) {
	for reason, stop := range map[string]func(*stubnode.Worker){
		"":           func(w *stubnode.Worker) { w.Remove() },
		"Terminated": func(w *stubnode.Worker) { w.Suspend() },
		"Evicted":    func(w *stubnode.Worker) { w.Evict(worker.Eviction{Message: "the disk is full"}) },
		"DeadlineExceeded": func(w *stubnode.Worker) {
			pod := w.Pod().DeepCopy()
			pod.Spec.ActiveDeadlineSeconds = new(int64(0))
			w.Update(pod)
		},
	} {
		t.Run(reason, func(t *testing.T) {
			w := newNode(t).running(job)
			stop(w)
			if run := wantFailed(t, w, reason).ContainerStatuses[0].State.Terminated; run.ExitCode != 0 || run.Reason != podspec.ReasonInterrupted {
				t.Errorf("the run ended as %v", run)
			}
		})
	}
}

func TestAnEvictionOutlivesTheKubeletThatBeganIt(t *testing.T) {
	n := newNode(t)
	w := n.running(job)
	var asked atomic.Bool
	n.Stub.Intercept(func(request any) (any, error) {
		if _, stops := request.(*runtimeapi.StopContainerRequest); stops {
			asked.Store(true)
			return nil, errors.New("no answer")
		}
		return nil, nil
	})
	w.Evict(worker.Eviction{Message: "the node is short of memory", Disruption: true})
	n.await("the stop signal", asked.Load)
	w.Abandon()
	n.Stub.Intercept(nil)
	n.Stub.Exit("db", 0)

	s := wantFailed(t, n.start(job), "Evicted")
	if s.Message != "the node is short of memory" || !slices.ContainsFunc(s.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.DisruptionTarget }) {
		t.Errorf("the status is %v", &s)
	}
}

func TestAJobIsKilledIfItsStopCannotBeRecorded(t *testing.T) {
	n := newNode(t)
	w := n.running(job)
	logs := filepath.Join(n.LogRoot(), "p")
	testbed.Check(t, os.RemoveAll(logs), os.WriteFile(logs, nil, 0o600))
	w.Remove()
	wantFailed(t, w, "")
	n.wantHistory("start db", "kill db")
}

func TestTheNextKubeletAdoptsARunningPodWithoutAdmittingIt(t *testing.T) {
	n := newNode(t)
	first := n.running(database)
	first.Abandon()
	n.Admit = func(*worker.Worker) error { return worker.Refuse("OutOfcpu", errors.New("the node is full")) }
	saved, sound := n.SavedPod("p")
	if !sound {
		t.Fatal("the pod was not saved")
	}
	s := n.Start(saved).Await(stubnode.Ready)
	testbed.WantEqual(t, "the container", s.ContainerStatuses[0].ContainerID, first.Status().ContainerStatuses[0].ContainerID)
	n.wantHistory("start db")
}

func TestAJobThatTheRuntimeHasLostIsNotRunTwice(t *testing.T) {
	n := newNode(t)
	w := n.running(job)
	w.Abandon()
	n.Stub.Forget()
	pod := w.Pod().DeepCopy()
	pod.Status = w.Status()
	wantFailed(t, n.Start(pod), "ContainerStatusUnknown")
	n.wantHistory("start db")
}

func TestASuspendedPodKeepsItsFilesAndRunsAgain(t *testing.T) {
	// A stop of the node must not count as one of a Job's failures.
	for policy, restarts := range map[string]int32{"Always": 1, "OnFailure": 0} {
		t.Run(policy, func(t *testing.T) {
			n, spec := newNode(t), "restartPolicy: "+policy+", "+database
			w := n.running(spec)
			if w.Suspend(); w.Wait() || !n.hasFiles() || ended(w.Status()) {
				t.Fatalf("the pod is %s, and has files: %t", w.Status().Phase, n.hasFiles())
			}
			testbed.WantEqual(t, "restarts", n.running(spec).Status().ContainerStatuses[0].RestartCount, restarts)
			n.wantHistory("start db", "stop db", "start db")
		})
	}
}

func TestARefusedPodFailsAndNeverStarts(t *testing.T) {
	n := newNode(t)
	n.Admit = func(*worker.Worker) error { return worker.Refuse("OutOfcpu", errors.New("the node is full")) }
	w := n.start(database)
	testbed.WantEqual(t, "the message", wantFailed(t, w, "OutOfcpu").Message, "the node is full")
	testbed.WantEqual(t, "the events", n.Events(), []string{"OutOfcpu"})
	n.wantHistory()
}

func TestAnUnsupportedPodFailsUnlessItsControllerWouldMakeCopiesWithoutEnd(t *testing.T) {
	for kind, want := range map[string]corev1.PodPhase{
		"": corev1.PodFailed, "Job": corev1.PodFailed, "DaemonSet": corev1.PodPending, "ReplicaSet": corev1.PodPending,
	} {
		t.Run(kind, func(t *testing.T) {
			n, pod := newNode(t), stubnode.Pod(t, "p", "hostPID: true, "+database)
			pod.OwnerReferences = []metav1.OwnerReference{{Kind: kind, Controller: new(kind != "")}}
			s := n.Start(pod).Await(func(s corev1.PodStatus) bool { return s.Reason == "UnsupportedField" })
			if s.Phase != want || !strings.Contains(s.Message, "spec.hostPID") || !strings.Contains(s.Message, "no cgroup") {
				t.Errorf("the pod is %s: %s", s.Phase, s.Message)
			}
			n.await("the event", func() bool { return slices.Contains(n.Events(), "UnsupportedField") })
			n.wantHistory()
		})
	}
}

func TestAPodThatRanWaitsOnceTheNodeNoLongerSupportsIt(t *testing.T) {
	n := newNode(t)
	w := n.running(database)
	w.Suspend()
	w.Wait()
	pod := stubnode.Pod(t, "p", "hostPID: true, "+database)
	pod.Status = w.Status()
	if s := n.Start(pod).Await(func(s corev1.PodStatus) bool { return s.Reason == "UnsupportedField" }); ended(s) || !n.hasFiles() {
		t.Errorf("the pod is %s, and has files: %t", s.Phase, n.hasFiles())
	}
	n.wantHistory("start db", "stop db")
}

func TestOnlyAPodsOwnFilesAreRelabelled(t *testing.T) {
	n := newNode(t)
	created := make(chan []*runtimeapi.Mount, 1)
	n.Stub.Intercept(func(request any) (any, error) {
		if create, ok := request.(*runtimeapi.CreateContainerRequest); ok {
			created <- create.Config.Mounts
		}
		return nil, nil
	})
	n.running(fmt.Sprintf(`volumes: [{name: own, emptyDir: {}}, {name: host, hostPath: {path: %q}}],
		containers: [{name: db, volumeMounts: [{name: own, mountPath: /own}, {name: host, mountPath: /host}]}]`, t.TempDir()))
	relabelled := map[string]bool{}
	for _, m := range <-created {
		relabelled[m.ContainerPath] = m.SelinuxRelabel
	}
	testbed.WantEqual(t, "relabelled", relabelled, map[string]bool{"/own": true, "/host": false, "/etc/hosts": true, "/dev/termination-log": true})
}

func TestAPostponedPodSaysWhyAndStartsOnceItMay(t *testing.T) {
	n := newNode(t)
	var free atomic.Bool
	n.Admit = func(*worker.Worker) error {
		if free.Load() {
			return nil
		}
		return worker.Postpone("PortInUse", errors.New("another pod has port 80"))
	}
	w := n.start(database)
	if s := w.Await(func(s corev1.PodStatus) bool { return s.Reason == "PortInUse" }); s.Phase != corev1.PodPending || w.Admitted() {
		t.Errorf("the pod is %s, and its requests count: %t", s.Phase, w.Admitted())
	}
	free.Store(true)
	w.Retry()
	testbed.WantEqual(t, "the reason afterwards", w.Await(stubnode.Ready).Reason, "")
}

func TestAPodThatCannotStartSaysWhyAndRunsNothing(t *testing.T) {
	for _, c := range []struct{ reason, spec string }{
		{"FailedMount", "volumes: [{name: v, configMap: {name: gone}}], containers: [{name: db, volumeMounts: [{name: v, mountPath: /v}]}]"},
		{"CreateContainerConfigError", "containers: [{name: db, envFrom: [{secretRef: {name: gone}}]}]"},
		{"CreateContainerConfigError", "securityContext: {runAsNonRoot: true}, " + database},
		{"ErrImageNeverPull", "containers: [{name: db, image: absent, imagePullPolicy: Never}]"},
		{"WaitingForDevices", "containers: [{name: db, resources: {limits: {example.com/gpu: 1}}}]"},
		{"UnsupportedField", "hostUsers: false, " + database},
	} {
		t.Run(c.reason, func(t *testing.T) {
			n := newNode(t)
			n.start(c.spec).Await(func(s corev1.PodStatus) bool { return s.Reason == c.reason || waiting(c.reason)(s) })
			n.wantHistory()
		})
	}
}

func TestAPrivateImageOnTheNodeIsOnlyForPodsThatCanPullIt(t *testing.T) {
	const spec = "containers: [{name: db, image: 'registry.test/private:1'}]"
	n := newNode(t)
	n.Secrets = map[string]*corev1.Secret{"login": {Type: corev1.SecretTypeDockerConfigJson, Data: map[string][]byte{
		corev1.DockerConfigJsonKey: []byte(`{"auths": {"registry.test": {"username": "owner", "password": "x"}}}`),
	}}}
	n.Stub.Intercept(func(request any) (any, error) {
		if pull, ok := request.(*runtimeapi.PullImageRequest); ok && pull.Auth.GetUsername() != "owner" {
			return nil, errors.New("access denied")
		}
		return nil, nil
	})
	for _, name := range []string{"first", "second"} {
		n.Start(stubnode.Pod(t, name, "imagePullSecrets: [{name: gone}, {name: login}], "+spec)).Await(stubnode.Ready)
	}
	s := n.start(spec).Await(waiting("ImagePullBackOff"))
	if message := s.ContainerStatuses[0].State.Waiting.Message; !strings.Contains(message, "access denied") {
		t.Errorf("the message is %q", message)
	}
	n.wantHistory("pull registry.test/private:1", "start db", "start db")
}

func TestAPodThatWillNotStopKeepsItsFilesAndSaysWhy(t *testing.T) {
	n := newNode(t)
	w := n.running(database)
	n.Stub.Intercept(func(request any) (any, error) {
		if _, stops := request.(*runtimeapi.StopContainerRequest); stops {
			return nil, errors.New("the shim does not answer")
		}
		return nil, nil
	})
	w.Remove()
	var blockage *worker.Blockage
	n.await("the failure", func() bool { blockage = w.Blockage(); return blockage != nil })
	if blockage.Halted() || !strings.Contains(blockage.Message, "the shim does not answer") || w.Released() || !n.hasFiles() || ended(w.Status()) {
		t.Errorf("it is held by %+v, has vacated: %t, has files: %t, and is %s", blockage, w.Released(), n.hasFiles(), w.Status().Phase)
	}
	n.Stub.Intercept(nil)
	if !w.Wait() || w.Blockage() != nil || n.hasFiles() {
		t.Errorf("afterwards it is held by %+v, and has files: %t", w.Blockage(), n.hasFiles())
	}
}

func TestAShorterGracePeriodCutsAStopShort(t *testing.T) {
	n := newNode(t)
	w := n.running(database)
	var stopping atomic.Bool
	n.Stub.Intercept(func(request any) (any, error) {
		if stop, ok := request.(*runtimeapi.StopContainerRequest); ok && stop.Timeout > 1000 {
			stopping.Store(true)
			<-t.Context().Done()
		}
		return nil, nil
	})
	remove := func(grace int64) {
		pod := w.Pod().DeepCopy()
		pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.Now()), &grace
		w.Update(pod)
	}
	remove(1 << 62)
	n.await("the stop signal", stopping.Load)
	remove(0)
	n.await("the removal", w.Released)
	n.wantHistory("start db", "kill db")
}

// absentCluster takes no status.
type absentCluster struct{ worker.Cluster }

func (absentCluster) UpdatePodStatus(context.Context, *corev1.Pod) error {
	return errors.New("the API server is away")
}

func TestAPodIsRestartedAndStoppedWhileItsClusterIsAway(t *testing.T) {
	n := newNode(t)
	n.running(database).Abandon()
	n.Cluster = absentCluster{n.Cluster}
	n.Stub.Exit("db", 1)
	w := n.start(database)
	n.await("the restart", func() bool { return len(n.Stub.History()) == 2 })
	w.Remove()
	n.await("the stop", func() bool { return len(n.Stub.History()) == 3 })
	n.wantHistory("start db", "start db", "stop db")
}

func TestTheTerminationMessageIsTheFileOrElseTheLogOfAFailure(t *testing.T) {
	for name, c := range map[string]struct {
		file, policy, want string
		code               int32
	}{
		"file":          {"no disk", "FallbackToLogsOnError", "no disk", 1},
		"long file":     {strings.Repeat("x", 5000), "File", strings.Repeat("x", 4096), 1},
		"log":           {"", "FallbackToLogsOnError", "last words\n", 1},
		"log not asked": {"", "File", "", 1},
		"success":       {"", "FallbackToLogsOnError", "", 0},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			w := n.running("restartPolicy: Never, containers: [{name: db, terminationMessagePolicy: " + c.policy + "}]")
			runs, err := w.Runs("db")
			testbed.Check(t, err)
			testbed.Check(t,
				os.WriteFile(runs[0].LogFile, []byte("2024-01-01T00:00:00Z stderr F last words\n"), 0o600),
				os.WriteFile(filepath.Join(n.Volumes.PodDir("p"), "containers/db/0"), []byte(c.file), 0o600),
			)
			n.Stub.Exit("db", c.code)
			<-runs[0].Exited
			testbed.WantEqual(t, "the message", w.Await(ended).ContainerStatuses[0].State.Terminated.Message, c.want)
		})
	}
}

func TestAContainerCannotFillTheNodeThroughItsOutput(t *testing.T) {
	n := newNode(t)
	runs, err := n.running(database).Runs("db")
	testbed.Check(t, err)
	log, hosts := runs[0].LogFile, filepath.Join(n.Volumes.PodDir("p"), "etc-hosts")
	reopen := sync.OnceValue(func() error { return os.WriteFile(log, nil, 0o600) })
	n.Stub.Intercept(func(request any) (any, error) {
		if _, ok := request.(*runtimeapi.ReopenContainerLogRequest); ok {
			return &runtimeapi.ReopenContainerLogResponse{}, reopen()
		}
		return nil, nil
	})
	testbed.Check(t, os.WriteFile(log, nil, 0o600), os.Truncate(log, 11<<20), os.WriteFile(hosts, []byte(strings.Repeat("x", 3<<20)), 0o600))
	testbed.Background(t, func(ctx context.Context) { worker.BoundOutput(ctx, n.Dir, n.Runtime, n.Log) })
	for _, path := range []string{log, hosts} {
		n.await(path+" to shrink", func() bool { info, err := os.Stat(path); return err == nil && info.Size() <= 1<<20 })
	}
}
