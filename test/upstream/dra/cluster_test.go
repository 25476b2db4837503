// Package dra_test meets berth's DRA driver and controller with a real API server,
// the stock scheduler and upstream's kubelet. It uses that kubelet's plugin and DRA
// managers only as libraries, which touch no cgroup and no kernel setting.
package dra_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	upstream "k8s.io/kubernetes/pkg/kubelet/cm/dra"
	"k8s.io/kubernetes/pkg/kubelet/config"
	"k8s.io/kubernetes/pkg/kubelet/pluginmanager"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/cluster/controller"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/test/upstream/controlplane"
)

const (
	installation = "berth-system"
	nodeName     = "node-a"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestDRA(t *testing.T) {
	startCluster(t).play(t,
		theSchedulerAllocatesAndUpstreamsKubeletPrepares, aDiskThatFailsIsUnhealthyAndTaintedOrWithdrawn,
		aPodWithANodeNameGetsItsClaimFromTheController, badInputGivesAnEventAndHoldsNothing, theControllersMethodsWorkWithoutRun,
		aKilledControllerLeavesNoClaimStuck, racingTheSchedulerAllocatesNoDiskTwice, aClaimThatLostItsDiskRecovers,
		anImmediateClaimKeepsItsDataWhileItsPodFitsOnlyElsewhere, anAgentWritesOnlyItsOwnSlices, byDefaultNoConfigMapIsRead)
}

// In 1.34 taints, health, binding conditions and consumable capacity are alpha, and off.
// A longer name would make the kubelet's socket paths too long.
func TestAlphaGatesOff(t *testing.T) {
	c := startCluster(t, "--emulated-version=1.34")
	c.taints = false
	c.play(t, theSchedulerAllocatesAndUpstreamsKubeletPrepares, aDiskThatFailsIsUnhealthyAndTaintedOrWithdrawn, aPodWithANodeNameGetsItsClaimFromTheController)
}

// cluster has one node. Its Pool "odd" has the first disk, and "raw" the other four,
// of which the last is twice as large.
type cluster struct {
	root       *testing.T
	plane      *controlplane.ControlPlane
	admin      *kubernetes.Clientset
	api        *kube.Client
	kubeconfig string
	taints     bool

	dir               string
	disks             []*testbed.Disk
	agentIdentity     *rest.Config
	agent, controller *controlplane.Process
	kubelet           *upstream.Manager
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func startCluster(t *testing.T, flags ...string) *cluster {
	plane := controlplane.Start(t, append(flags, "--disable-admission-plugins=TaintNodesByCondition")...)
	admin := plane.Admin(t)
	c := &cluster{root: t, plane: plane, admin: kubernetes.NewForConfigOrDie(admin), api: must(kube.New(admin)), kubeconfig: controlplane.Kubeconfig(t, admin), dir: t.TempDir()}
	c.taints = must(c.admin.Discovery().ServerVersion()).Minor != "34"
	launch := func(name string, own ...string) {
		controlplane.Launch(t, "tools/"+name, append(append(own, flags...), "--leader-elect=false", "--secure-port=0",
			"--kubeconfig="+controlplane.Kubeconfig(t, plane.User(t, "system:"+name)))...)
	}
	launch("kube-scheduler")
	launch("kube-controller-manager", "--use-service-account-credentials", "--controllers=resourceclaim-controller,serviceaccount-controller")
	c.install("--set=dra.configMaps=true")
	c.startController("")
	c.addNode(t)
	return c
}

// install installs or upgrades the chart, with those further flags.
func (c *cluster) install(flags ...string) {
	helm := exec.Command(testbed.Built(c.root, "tools/helm"), append([]string{"upgrade", "--install", "--create-namespace", "--set=image=berth", "berth",
		filepath.Join(testbed.Checkout(), "charts", "berth"), "--kubeconfig=" + c.kubeconfig, "--namespace=" + installation}, flags...)...)
	helm.Env = []string{"HOME=" + c.root.TempDir()}
	if out, err := helm.CombinedOutput(); err != nil {
		c.root.Fatalf("helm: %v\n%s", err, out)
	}
}

func (c *cluster) play(t *testing.T, plays ...func(*scene)) {
	for _, play := range plays {
		name := strings.TrimPrefix(filepath.Ext(runtime.FuncForPC(reflect.ValueOf(play).Pointer()).Name()), ".")
		if !t.Run(name, func(t *testing.T) { play(newScene(t, c)) }) {
			t.Fatalf("the agent:\n%s\nthe controller:\n%s", c.agent.Log(), c.controller.Log())
		}
	}
	c.agent.Stop()
	c.berth("check", "--root="+filepath.Join(c.dir, "root"))
}

func (c *cluster) berth(args ...string) string {
	return testbed.Command(c.root, berthnode.Binary(c.root), args...)
}

func (c *cluster) token(account string, pod *authenticationv1.BoundObjectReference) *rest.Config {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: pod}}
	return c.plane.Bearer(must(c.admin.CoreV1().ServiceAccounts(installation).CreateToken(c.root.Context(), account, request, metav1.CreateOptions{})).Status.Token)
}

// startController starts one that dies at the point, if there is one, and need not wait for the last one's Lease.
func (c *cluster) startController(point failpoint.Point) {
	t := c.root
	_ = c.admin.CoordinationV1().Leases(installation).Delete(t.Context(), controller.LeaseName, metav1.DeleteOptions{}) // The first finds none.
	cmd := exec.Command(berthnode.Binary(t), "controller", "--namespace="+installation, "--csi-address="+filepath.Join(t.TempDir(), "csi.sock"),
		"--kubeconfig="+controlplane.Kubeconfig(t, c.token("berth-controller", nil)))
	cmd.Env = append(os.Environ(), failpoint.Variable+"="+string(point))
	c.controller = controlplane.Run(t, cmd)
}

func (c *cluster) addNode(t *testing.T) {
	ctx := t.Context()
	node := must(c.api.Nodes.Create(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName}, Status: corev1.NodeStatus{
		Allocatable: corev1.ResourceList{corev1.ResourcePods: resource.MustParse("110")},
		Conditions:  []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
	}}))
	var links []string
	for _, size := range []int64{16, 16, 16, 16, 32} {
		disk := testbed.NewDisk(t, size<<20)
		c.disks, links = append(c.disks, disk), append(links, disk.Link())
	}
	for name, paths := range map[string][]string{"odd": links[:1], "raw": links[1:]} {
		testbed.Eventually(t, func() error {
			_, err := c.api.Pools.Create(ctx, &v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.PoolSpec{
				Disks: &v1alpha1.DiskSelector{Paths: paths},
				Whole: &v1alpha1.WholePool{Via: []v1alpha1.Door{v1alpha1.DoorCSI, v1alpha1.DoorDRA}, AfterUse: v1alpha1.AfterUseWipe},
			}})
			return err
		})
	}
	pod := must(c.api.Pods.Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: installation, Name: "agent"},
		Spec:       corev1.PodSpec{NodeName: nodeName, ServiceAccountName: "berth-agent", Containers: []corev1.Container{{Name: "agent", Image: "berth"}}},
	}))
	c.agentIdentity = c.token("berth-agent", &authenticationv1.BoundObjectReference{Kind: "Pod", APIVersion: "v1", Name: pod.Name, UID: pod.UID})
	c.startAgent()
	c.startKubelet(t, node)
}

func (c *cluster) kubeletDir() string { return filepath.Join(c.dir, "k") }

func (c *cluster) startAgent() {
	c.agent = controlplane.Run(c.root, exec.Command(berthnode.Binary(c.root), "agent", "--root="+filepath.Join(c.dir, "root"), "--node-name="+nodeName,
		"--namespace="+installation, "--fuse=0", "--kubelet-dir="+c.kubeletDir(), "--cdi-dir="+filepath.Join(c.dir, "cdi"),
		"--kubeconfig="+controlplane.Kubeconfig(c.root, c.agentIdentity)))
}

func (c *cluster) startKubelet(t *testing.T, node *corev1.Node) {
	var quiet klog.Logger
	ctx, stop := context.WithCancel(klog.NewContext(context.Background(), quiet))
	client := kubernetes.NewForConfigOrDie(c.plane.User(t, "system:node:"+nodeName, "system:nodes"))
	c.kubelet = must(upstream.NewManager(quiet, client, t.TempDir()))
	// With its sources never ready, it unprepares only when it is told to.
	ready := config.NewSourcesReady(func(sets.Set[string]) bool { return false })
	if err := c.kubelet.Start(ctx, func() []*corev1.Pod { return nil }, func(context.Context) (*corev1.Node, error) { return node, nil }, ready); err != nil {
		t.Fatal(err)
	}
	plugins := pluginmanager.NewPluginManager(filepath.Join(c.kubeletDir(), "plugins_registry"), new(record.FakeRecorder))
	plugins.AddHandler(registration.DRAPlugin, c.kubelet.GetWatcherHandler())
	go plugins.Run(ctx, ready, ctx.Done())
	t.Cleanup(func() {
		stop()
		c.kubelet.Stop()
	})
}

func second[T any](_ T, err error) error { return err }

func want(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}
