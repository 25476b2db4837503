package cluster_test

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

// here is each agent's own directory, so that one Pool means other files and disks on each node.
const here = "/proc/self/cwd"

type node struct {
	*cluster
	spec.NodeClient
	name, id, dir string
	agent         *controlplane.Process
	identity      *rest.Config
	cable         *cable
}

func (c *cluster) newNode(t *testing.T, name string) *node {
	n := &node{cluster: c, name: name, id: name, dir: t.TempDir(), cable: newCable(t, strings.TrimPrefix(c.plane.Bearer("").Host, "https://"))}
	conn := must(socket.GRPC(csi.Socket(filepath.Join(n.dir, "kubelet"))))
	t.Cleanup(func() { _ = conn.Close() })
	n.NodeClient = spec.NewNodeClient(conn)
	n.register(t)
	n.start(t)
	return n
}

// register does a new kubelet's part, and gives the node its agent's pod.
func (n *node) register(t *testing.T) {
	t.Helper()
	ctx := t.Context()
	object := must(n.api.Nodes.Create(ctx, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: n.name, Labels: map[string]string{corev1.LabelHostname: n.name, v1alpha1.TopologyKey: n.id}},
		Status: corev1.NodeStatus{
			Allocatable: corev1.ResourceList{corev1.ResourcePods: resource.MustParse("110")},
			Conditions:  []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
		},
	}))
	_ = n.admin.StorageV1().CSINodes().Delete(ctx, n.name, metav1.DeleteOptions{}) // Only a node that returns has one.
	must(n.admin.StorageV1().CSINodes().Create(ctx, &storagev1.CSINode{
		ObjectMeta: metav1.ObjectMeta{Name: object.Name},
		Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: v1alpha1.CSIDriverName, NodeID: n.id, TopologyKeys: []string{v1alpha1.TopologyKey}}}},
	}, metav1.CreateOptions{}))
	var pod *corev1.Pod
	testbed.Eventually(t, func() (err error) {
		pod, err = n.api.Pods.Create(ctx, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: installation, GenerateName: "agent-"},
			Spec:       corev1.PodSpec{NodeName: n.name, ServiceAccountName: "berth-agent", Containers: []corev1.Container{{Name: "agent", Image: "berth"}}},
		})
		return err
	})
	n.identity = n.token("berth-agent", &authenticationv1.BoundObjectReference{Kind: "Pod", APIVersion: "v1", Name: pod.Name, UID: pod.UID})
}

// unregister deletes the Node.
func (n *node) unregister(t *testing.T) {
	t.Helper()
	if err := n.api.Nodes.Delete(t.Context(), must(n.api.Nodes.Get(t.Context(), n.name))); err != nil {
		t.Fatal(err)
	}
}

func (n *node) command(args ...string) *exec.Cmd {
	cmd := exec.Command(testbed.Built(n.root, "berth"), append(args, "--root="+filepath.Join(n.dir, "root"))...)
	cmd.Dir, cmd.Env = n.dir, os.Environ()
	return cmd
}

func (n *node) agentCommand(flags ...string) *exec.Cmd {
	config := rest.CopyConfig(n.identity)
	config.Host = "https://" + n.cable.Addr().String()
	return n.command(append([]string{"agent", "--node-name=" + n.name, "--namespace=" + installation, "--fuse=0", "--move-address=127.0.0.1:0",
		"--kubelet-dir=" + filepath.Join(n.dir, "kubelet"), "--kubeconfig=" + controlplane.Kubeconfig(n.root, config)}, flags...)...)
}

// start returns once the agent serves its kubelet, and has reported.
func (n *node) start(t *testing.T, flags ...string) {
	t.Helper()
	n.agent = controlplane.Run(n.root, n.agentCommand(flags...))
	n.awaitReady(t, true)
	info := must(n.NodeGetInfo(t.Context(), &spec.NodeGetInfoRequest{}, grpc.WaitForReady(true)))
	if got := info.GetAccessibleTopology().GetSegments()[v1alpha1.TopologyKey]; got != n.id {
		t.Fatalf("the agent of %s gives its ID as %q, want %q", n.name, got, n.id)
	}
}

func (n *node) stop(t *testing.T) {
	t.Helper()
	if status := n.agent.Stop(); status != 0 {
		t.Errorf("the agent of %s ended with %d:\n%s", n.name, status, n.agent.Log())
	}
}

func (n *node) storage(t *testing.T) *v1alpha1.NodeStorage {
	storage, err := n.api.NodeStorages.Get(n.root.Context(), n.id)
	if kube.IgnoreNotFound(err) != nil {
		t.Fatal(err)
	}
	return storage
}

func (n *node) awaitReady(t *testing.T, ready bool) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if silence := nodecapacity.Silence(n.storage(t)); ready != (silence == "") {
			return fmt.Errorf("%s: the silence is %q; its agent logs:\n%s", n.name, silence, n.agent.Log())
		}
		return nil
	})
}

// cable carries an agent's connections to the API server, unless it is cut.
type cable struct {
	net.Listener
	mu    sync.Mutex
	isCut bool
	conns []net.Conn
}

func newCable(t *testing.T, server string) *cable {
	c := &cable{Listener: must(net.Listen("tcp", "127.0.0.1:0"))}
	t.Cleanup(func() { _ = c.Close(); c.cut(true) })
	carry := func(to, from net.Conn) { _, _ = io.Copy(to, from); _ = to.Close() }
	go func() {
		for near, err := c.Accept(); err == nil; near, err = c.Accept() {
			c.mu.Lock()
			if c.isCut {
				_ = near.Close()
			} else if far, err := net.Dial("tcp", server); err != nil {
				_ = near.Close()
			} else {
				c.conns = append(c.conns, near, far)
				go carry(near, far)
				go carry(far, near)
			}
			c.mu.Unlock()
		}
	}()
	return c
}

func (c *cable) cut(cut bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isCut = cut
	for c.isCut && len(c.conns) > 0 {
		_ = c.conns[0].Close()
		c.conns = c.conns[1:]
	}
}
