package joined_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/test/upstream/joined"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// TestJoined plays the scenes in turn on one cluster. Each leaves it with no pods.
func TestJoined(t *testing.T) {
	s := newStage(t)
	for _, play := range []func(*scene){
		aNodeRegistersAndMayWriteOnlyItsOwn,
		kubectlReachesAPod,
		aShipperReadsLogsFromVarLogAlone,
		aPodGetsWhatAClusterGives,
		aPullUsesThePodsSecret,
		whatBerthLacksIsRejectedByName,
		aPodIsTurnedAwayUnderKubernetesReasons,
		aRuleRestartsAllOfAPodsContainersInPlace,
		aPodRunsUnderItsRuntimeClass,
		aRefusedPodOfAControllerWaitsAndIsNotReplaced,
		aDeletedPodStopsGracefullyAndEnds,
		aStaticPodHasAMirror,
		aPodThatDoesNotFitFails,
		aNodeUnderPressureSaysSoRefusesAndEvicts,
		onlyThoseAllowedReachTheKubeletsAPI,
		othersPluginsWorkUnchanged,
		aRegistryPluginGivesDevicesAndAnUnservedResourceIsSkipped,
		aVolumeIsAttachedBeforeItIsStagedAndDetachedAfter,
		aDriverGetsTokensAgainAndExpandsItsVolume,
		berthsOwnVolumeGrows,
		aRestrictedSidecarSharesItsFUSEMount,
		localVolumesKeepOffBerthsDisks,
		anotherDriversClaimIsAdopted,
		podsRunOnWithoutTheAPIServer,
		podsWhoseCopiesAreLostWaitForTheAPIServer,
		podsWhoseCopiesAreLostStopWithTheNode,
		aNodeThatIsStoppedAsItJoinsStopsThePodsThatItFound,
		aNodeThatStartsBeforeItsRouteKeepsItsAddress,
		aStatefulSetHasVolumesFuseAndADiskAndIsDrained,
		postgreSQLMovesByEvacuateAndBackByDrain,
		aBackupRunsItsHooksAndRestoresOnTheOtherNode,
		anExtendedResourceOfADeviceClassIsGivenOrAwaited,
		jobsRaceForDisks,
		pluginsInPodsFindUpstreamsDirectories, // It is last, since it adds a node.
	} {
		name := strings.TrimPrefix(filepath.Ext(runtime.FuncForPC(reflect.ValueOf(play).Pointer()).Name()), ".")
		t.Run(name, func(t *testing.T) { play(s.newScene(t)) })
	}
}

// stage is a cluster of two nodes, with all that the chart would run.
type stage struct {
	*joined.Cluster
	root           *testing.T
	a, b           *joined.Node
	manifests      string
	killController func()
	scenes         int
}

func newStage(t *testing.T) *stage {
	s := &stage{Cluster: joined.Start(t, "--controllers=replicaset-controller"), root: t, manifests: t.TempDir()}
	s.killController = s.StartController(s.InstallDrainWebhook(t))
	s.StartScheduler()
	s.a = s.Join("node-a", "--cluster-dns=10.96.0.10", "--manifests="+s.manifests, "--node-labels=rack=one")
	s.b = s.Join("node-b", "--request-serving-certificate", "--allowed-unsafe-sysctls=net.core.*", "--register-with-taints=example.com/role=db:PreferNoSchedule")
	s.a.AwaitReady(t)
	s.b.AwaitReady(t)
	return s
}

// scene is one test's use of the stage, in a namespace of its own.
type scene struct {
	*testing.T
	*stage
	name string
}

func (s *stage) newScene(t *testing.T) *scene {
	s.scenes++
	scene := &scene{t, s, fmt.Sprint("s", s.scenes)}
	must(s.Admin.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: scene.name}}, metav1.CreateOptions{}))
	scene.eventually(func() error {
		_, err := s.Admin.CoreV1().ServiceAccounts(scene.name).Get(t.Context(), "default", metav1.GetOptions{})
		return err
	})
	t.Cleanup(scene.strike)
	return scene
}

// strike deletes the scene's pods and claims, and waits for the nodes to hold nothing of them.
func (s *scene) strike() {
	if s.Failed() {
		out, _ := s.Kubectl("", "--namespace="+s.name, "get", "pods,pvc,resourceclaims,events", "--output=wide")
		s.Logf("%s\nnode-a:\n%s\nnode-b:\n%s", out, s.a.Log(), s.b.Log())
	}
	s.kubectl("delete", "replicasets,statefulsets,jobs,pods,pvc", "--all", "--wait=false")
	s.eventually(func() error {
		ctx := context.Background() // The test's has ended.
		pods, volumes := must(s.API.Pods.In(s.name).List(ctx)), must(s.API.Volumes.List(ctx))
		if dirs := must(filepath.Glob(filepath.Join(filepath.Dir(s.a.Dir), "*", "kubelet", "pods", "*"))); len(pods)+len(volumes)+len(dirs) > 0 {
			return fmt.Errorf("%d pods, %d Volumes and the directories %q are left", len(pods), len(volumes), dirs)
		}
		// A disk is released a moment after its pod's directory goes.
		for _, storage := range must(s.API.NodeStorages.List(ctx)) {
			for _, d := range storage.Status.Disks {
				if d.Door != "" {
					return fmt.Errorf("%s has not released %+v", storage.Name, d)
				}
			}
		}
		return nil
	})
}

func (s *scene) check(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *scene) eventually(check func() error) {
	s.Helper()
	testbed.Eventually(s.T, check)
}

func (s *scene) kubectl(args ...string) string {
	s.Helper()
	out, err := s.Kubectl("", append([]string{"--namespace=" + s.name}, args...)...)
	s.check(err)
	return out
}

func (s *scene) shell(pod, script string) string {
	s.Helper()
	return s.kubectl("exec", pod, "--", "sh", "-ec", script)
}

// expand writes out what the scenes' manifests have in common.
func (s *scene) expand(manifests string) string {
	return "---\n" + strings.NewReplacer(
		"IMAGE", "image: "+berthnode.Image, "SCENE", s.name, "HERE", joined.Here, "IDLE", "trap exit TERM; sleep 1d & wait",
	).Replace(manifests)
}

func (s *scene) apply(manifests string) {
	s.Helper()
	s.Apply(s.T, s.expand(manifests), "--namespace="+s.name)
}

// pod makes a pod on a node, from the rest of its spec.
func (s *scene) pod(name string, node *joined.Node, spec string) {
	s.Helper()
	s.apply(fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {nodeName: %s, %s}}", name, node.Name, spec))
}

func (s *scene) await(name string, condition func(*corev1.Pod) bool) (pod *corev1.Pod) {
	s.Helper()
	s.eventually(func() (err error) {
		if pod, err = s.API.Pods.In(s.name).Get(s.Context(), name); err == nil && !condition(pod) {
			err = fmt.Errorf("pod %s has the status %s", name, must(json.Marshal(pod.Status)))
		}
		return err
	})
	return pod
}

func (s *scene) awaitReady(name string) *corev1.Pod { s.Helper(); return s.await(name, podspec.Ready) }

// awaitOutput waits until kubectl prints all the words.
func (s *scene) awaitOutput(args []string, words ...string) {
	s.Helper()
	s.eventually(func() error {
		out, err := s.Kubectl("", append([]string{"--namespace=" + s.name}, args...)...)
		if err == nil && !hasAll(out, words...) {
			err = fmt.Errorf("kubectl %q prints %q, want %q", args, out, words)
		}
		return err
	})
}

func (s *scene) want(text string, words ...string) {
	s.Helper()
	if !hasAll(text, words...) {
		s.Fatalf("got %q, want %q in it", text, words)
	}
}

func (s *scene) write(path, text string) {
	s.Helper()
	s.check(os.WriteFile(path, []byte(text), 0o644))
}

func hasAll(text string, words ...string) bool {
	return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) })
}

// must is for calls that only a broken test bed fails.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
