// Package cluster_test runs berth as a cluster does: the chart installed by Helm
// into a real control plane, with the controller, the provisioner and three
// agents as processes, each under its own identity. The test plays the kubelets.
package cluster_test

import (
	"errors"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

const installation = "berth-system"

func TestMain(m *testing.M) { testbed.Main(m) }

// TestCluster runs the scenes in turn on one cluster. Each leaves it as it found it.
func TestCluster(t *testing.T) {
	c := startCluster(t)
	for _, play := range []func(*scene){
		theServerAndStandaloneJudgePoolsAlike,
		aVolumeCannotMoveOrTakeBackErasure,
		anAgentWritesOnlyItsOwnNodesObjects,
		aStatefulSetKeepsItsDataOnThreeNodes,
		aWholeDiskIsZeroedBetweenTenants,
		aClaimBindsAtOnceAndIsRetained,
		anEphemeralVolumeGoesWithItsPod,
		csiSanityPasses,
		aClaimGrowsWithinItsPool,
		restoresAndClonesLandWhereTheirPodsRun,
		aCopyFromAnotherNodeOutlastsCrashesAndStaysCancelled,
		aMoveThatCannotWorkIsRefusedBeforeAnythingIsCopied,
		aPodsClaimsAndSnapshotsMoveTogether,
		aVolumeMovesToAnotherPoolOfItsNode,
		wholeDisksAndFilePoolsAreDrained,
		aBudgetHoldsAMoveAndACancelLeavesTheSource,
		aMoveOutlastsAnAgentKilledAtAnyStep,
		aMoveOutlastsTheControllerKilledAtAnyStep,
		aMoveWhoseObjectIsLostIsSettledByItsVolume,
		anOldCopyOutlastsDoubtAboutTheNewOne,
		aClaimIsRolledBackUnderItsPod,
		aRollbackOutlastsAKilledAgentOrController,
		aVolumeIsExportedAndImportedOnItsNode,
		aStandbyFollowsItsClaimUntilThatWithdrawsOrIsDeleted,
		aNodeThatIsOnlyCutOffKeepsItsVolumeAndAForgottenOneOffersItsStandby,
		aNodeKilledDuringARefreshIsReplacedByItsStandbysAndNeverWritesAgain,
		aDeferredGrowthEndsWithTheClaimsNewSize,
		aRefusedSnapshotIsNeverTakenAndCanBeDeleted,
		aSnapshotThatWasInterruptedOrKeptWaitingFails,
		aSnapshotThatIsCancelledOrInterruptedIsNeverTaken,
		restoresHoldUpNothingAndStayCancelled,
		aSnapshotReturnsByNameAfterLostObjects,
		aSnapshotFollowsAContentThatIsRebound,
		snapshotsWorkWithoutTheCRDsOfGroups,
		aGroupIsTakenAtOneMomentOrRefusedForGood,
		aPolicyTakesAndDeletesSnapshotsAndShowsFailures,
		aBackupRestoresOnAnyNodeAndOnlyInItsNamespace,
		onlyTheControllerReadsOneSecretAndHooksNeedTheRightToExec,
		aReboundVolumeReturnsToItsSecondClaim,
		aVolumeReboundWithNoControllerNeverReturnsToItsFirstClaim,
		aVolumeIsKeptWhileAnotherPersistentVolumeHasIt,
		aClaimWhoseVolumeObjectIsMissingIsErased,
		aVolumeThatItsNodeCannotSeeIsNotCalledErased,
		aSavedClaimNeverStartsEmpty,
		aGarbledMirrorStopsNoNodeForGood,
		checkSaysWhatANodeFinds,
		badInputGivesAnEventThatNamesTheCause,
		aRefusedPoolKeepsNoOtherOut,
		aNodeWithCapacityForOneOfTwoClaimsGetsNeither,
		anAgentAdmitsAGroupWholeOrNotAtAll,
		halfAGroupIsAdmittedAfresh,
		aClaimLeftUnmarkedFollowsItsVolume,
		aSharedClaimIsChargedOnceAndItsPodReturnsToAFullNode,
		aBurstFillsTheClusterThroughAControllerCrash,
		aPoolThatGainsADiskTakesTheWaitingPod,
		aDiskSelectedOnTwoNodesIsLeftAlone,
		aClaimDeletedWhileItsVolumeIsMadeLeavesNone,
		anAgentKilledMidwayFinishesTheJob,
		aSilentNodeGetsNoVolumesUntilItIsHeardAgain,
		aVolumeThatWasReadyIsNeverMadeAgainEmpty,
		aReimagedNodeGetsEveryVolumeBack,
		repairRebuildsACorruptLedgerAndLostObjects,
		aFailingOrMissingDiskIsReportedToItsClaimAndPod,
		aReplacementNodeInheritsAnID,
		listingsSpanTheCluster,
		aDiskIsWipedOnlyOnRequest,
		aForgottenDiskIsSetAsideWhenItReturns,
		aForgottenNodesPodsStartElsewhere,
		lvmWritesToNoDiskThatTwoNodesSelect,
		aDrainIsRefusedCancelledOrFinished,
		aForgottenDiskTakesEachVolumeThatHasAPartOnIt,
		aStandbyControllerTakesOver,
		capacityTrackingCanBeTurnedOff,
		dataOutlivesTheChartTheCRDsAndTheNode,
	} {
		name := strings.TrimPrefix(filepath.Ext(runtime.FuncForPC(reflect.ValueOf(play).Pointer()).Name()), ".")
		t.Run(name, func(t *testing.T) { play(newScene(t, c)) })
	}
}

type cluster struct {
	// root owns every process, so that one restarted in a scene outlives it.
	root       *testing.T
	plane      *controlplane.ControlPlane
	admin      *kubernetes.Clientset
	api        *kube.Client
	kubeconfig string
	leader     *replica
	nodes      []*node
	scenes     int
}

func startCluster(t *testing.T) *cluster {
	// No kubelet is there to lift the taint of a new node.
	plane := controlplane.Start(t, "--disable-admission-plugins=TaintNodesByCondition")
	admin := plane.Admin(t)
	c := &cluster{root: t, plane: plane, admin: kubernetes.NewForConfigOrDie(admin), api: must(kube.New(admin)), kubeconfig: controlplane.Kubeconfig(t, admin)}
	launch := func(name string, flags ...string) {
		controlplane.Launch(t, "tools/"+name, append(flags, "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400",
			"--kubeconfig="+controlplane.Kubeconfig(t, plane.User(t, "system:"+name)))...)
	}
	launch("kube-scheduler")
	launch("kube-controller-manager", "--use-service-account-credentials",
		"--controllers=persistentvolume-binder-controller,persistentvolumeclaim-protection-controller,persistentvolume-protection-controller,"+
			"ephemeral-volume-controller,statefulset-controller,disruption-controller,garbage-collector-controller,serviceaccount-controller")
	c.install(t)
	c.leader = c.startReplica()
	for _, name := range []string{"node-a", "node-b", "node-c"} {
		c.nodes = append(c.nodes, c.newNode(t, name))
	}
	return c
}

func (c *cluster) helm(t *testing.T, args ...string) {
	t.Helper()
	cmd := exec.Command(testbed.Built(t, "tools/helm"), append(args, "--kubeconfig="+c.kubeconfig, "--namespace="+installation)...)
	cmd.Env = []string{"HOME=" + t.TempDir()}
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("helm %v: %v\n%s", args, err, out)
	}
}

// install installs or upgrades the chart, with a Pool that selects no node and a class for it.
func (c *cluster) install(t *testing.T, flags ...string) {
	t.Helper()
	c.helm(t, append([]string{"upgrade", "--install", "--create-namespace", "--set=image=berth", "berth", filepath.Join(testbed.Checkout(), "charts", "berth"),
		"--set-json", `pools=[{"name": "charted", "spec": {"nodeSelector": {"matchLabels": {"no": "node"}}, "file": {"directory": "/nowhere"}}}]`,
		"--set-json", `storageClasses=[{"name": "charted", "pool": "charted"}]`}, flags...)...)
}

// token returns a client with a service account's token, which may be bound to a pod.
func (c *cluster) token(account string, pod *authenticationv1.BoundObjectReference) *rest.Config {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: pod}}
	return c.plane.Bearer(must(c.admin.CoreV1().ServiceAccounts(installation).CreateToken(c.root.Context(), account, request, metav1.CreateOptions{})).Status.Token)
}

// replica is one pod of the controller.
type replica struct {
	socket                  string
	controller, provisioner *controlplane.Process
}

func (c *cluster) startReplica(flags ...string) *replica {
	t := c.root
	r := &replica{socket: filepath.Join(t.TempDir(), "csi.sock")}
	common := []string{"--csi-address=" + r.socket, "--kubeconfig=" + controlplane.Kubeconfig(t, c.token("berth-controller", nil))}
	r.controller = controlplane.Launch(t, "berth", append(append([]string{"controller", "--namespace=" + installation}, flags...), common...)...)
	r.provisioner = controlplane.Launch(t, "tools/csi-provisioner", append(common, "--extra-create-metadata", "--strict-topology", "--immediate-topology=false",
		"--timeout=5m", "--retry-interval-max=2s", "--kube-api-qps=200", "--kube-api-burst=400")...)
	return r
}

func (r *replica) stop(t *testing.T) {
	t.Helper()
	r.provisioner.Kill()
	if status := r.controller.Stop(); status != 0 {
		t.Errorf("the controller ended with %d:\n%s", status, r.controller.Log())
	}
}

// berth runs a command against the cluster, and returns its output and exit status.
func (c *cluster) berth(args ...string) (string, int) {
	return run(exec.Command(testbed.Built(c.root, "berth"), append(args, "--kubeconfig="+c.kubeconfig)...))
}

func run(cmd *exec.Cmd) (string, int) {
	out, err := cmd.CombinedOutput()
	if _, exited := errors.AsType[*exec.ExitError](err); err != nil && !exited {
		return err.Error(), -1
	}
	return string(out), cmd.ProcessState.ExitCode()
}

// must is for calls that only a broken test bed fails.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
