//go:build vm

package chart_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest"
	"berth.io/berth/test/upstream/controlplane"
)

var agents = metav1.ListOptions{LabelSelector: "app.kubernetes.io/component=agent"}

// The control plane and the chart's Deployments run outside the guest, which is slow.
func TestUpstreamKubeletRunsTheChartsAgentAndAPodWithAVolumeFUSEAndADisk(t *testing.T) {
	ctx, node, c := t.Context(), startNode(t), startCluster(t)
	c.startControllers(t)
	c.install(t, string(must(os.ReadFile("testdata/values.yaml"))))
	c.runDeployments(t, node)
	m := c.joinGuest(t, "/var/lib/k0s/kubelet", testbed.Built(t, "example.tar"))
	t.Cleanup(func() { c.logEvents(t) })
	first := c.awaitAgent(m, "")
	disk := must(m.NewDisk(guest.SCSI, "raw", 16<<20))

	tenant := string(must(os.ReadFile("testdata/tenant.yaml")))
	c.apply(t, tenant)
	c.awaitTenant(m, "1 run(s), group 2000, through fuse", "The disk has 16777216 bytes, 0 used.", "The device gives 3 bytes.", "tick")
	if !bytes.HasPrefix(must(os.ReadFile(disk.File)), []byte("secret")) {
		t.Error("what the pod wrote is not on the disk")
	}
	check(t, lacking(m.inAgent("berth who"), "tenant", "berth.io/fuse", "disk.berth.io/raw"))

	// As in an upgrade, the agent is replaced under a pod that keeps writing.
	check(t, c.CoreV1().Pods(installation).DeleteCollection(ctx, metav1.DeleteOptions{}, agents))
	c.awaitAgent(m, first)
	c.awaitTenant(m, strings.Repeat("tick\n", strings.Count(m.tenantLog(), "tick")+1))

	c.deleteTenant(m)
	c.apply(t, tenant)
	c.awaitTenant(m, "2 run(s)", "bytes, 0 used.", "tick")

	c.deleteTenant(m)
	must(m.NewDisk(guest.SCSI, "thin-old", 128<<20))
	c.apply(t, string(must(os.ReadFile("testdata/thin.yaml"))))
	c.awaitTenant(m, "Written to LVM-", "Read data.")
	c.replaceThinDisk(m)
	c.awaitTenant(m, strings.Repeat("Read data.\n", strings.Count(m.tenantLog(), "Read ")+1))

	c.deleteTenant(m)
	check(t, c.CoreV1().PersistentVolumeClaims("default").DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
	m.await("the volumes to go", func() error {
		if left := must(c.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})).Items; len(left) > 0 {
			return errors.New(asJSON(left))
		}
		return nil
	})
	m.awaitSilence("nothing to be left", "grep csi /proc/mounts; losetup; find /state/files -name 'pvc-*'; ls /dev | grep termination")
	m.inAgent("berth check")
	c.awaitAgent(m, first) // It fails if the agent has restarted.
}

// replaceThinDisk plugs in a disk, and drains the old one as an operator would, through the API.
func (c *cluster) replaceThinDisk(m machine) {
	t, api := m.t, must(kube.New(c.plane.Admin(m.t)))
	must(m.NewDisk(guest.SCSI, "thin-new", 128<<20))
	ids := map[string]string{}
	m.await("the new disk to join", func() error {
		disks := must(api.NodeStorages.Get(t.Context(), nodeName)).Status.Disks
		for _, d := range disks {
			if strings.Contains(d.Reason, "unallocated") {
				ids[d.Serial] = d.ID
			}
		}
		if len(ids) != 2 {
			return errors.New(asJSON(disks))
		}
		return nil
	})
	ctx, cancel := context.WithTimeout(t.Context(), guest.Patience)
	defer cancel()
	out, err := command.Run(ctx, testbed.Built(t, "berth"), "disk", "drain", ids["thin-old"], "--kubeconfig="+c.kubeconfig)
	check(t, errors.Join(err, lacking(string(out), "can be pulled")))
	m.await("the Volume to name the new disk", func() error {
		return lacking(asJSON(must(api.Volumes.List(t.Context()))), `"disk":`+asJSON(ids["thin-new"]))
	})
}

func (c *cluster) startControllers(t *testing.T) {
	launch := func(name string, flags ...string) {
		controlplane.Launch(t, "tools/"+name, append(flags, "--leader-elect=false", "--secure-port=0",
			"--kubeconfig="+controlplane.Kubeconfig(t, c.plane.User(t, "system:"+name)))...)
	}
	launch("kube-scheduler")
	launch("kube-controller-manager", "--use-service-account-credentials",
		"--controllers=daemonset-controller,replicaset-controller,serviceaccount-controller,root-ca-certificate-publisher-controller,"+
			"persistentvolume-binder-controller,persistentvolumeclaim-protection-controller,persistentvolume-protection-controller")
}

func (c *cluster) logEvents(t *testing.T) {
	if t.Failed() {
		var events corev1.EventList
		check(t, c.CoreV1().RESTClient().Get().Resource("events").Do(context.Background()).Into(&events))
		for _, event := range events.Items {
			t.Log(event.InvolvedObject.Name, event.Reason, event.Message)
		}
	}
}

// awaitAgent returns the UID of an agent's pod other than the former, once it passes its probes.
func (c *cluster) awaitAgent(m machine, former types.UID) (uid types.UID) {
	m.await("the agent to be ready", func() error {
		pods := must(c.CoreV1().Pods(installation).List(m.t.Context(), agents)).Items
		for _, pod := range pods {
			for _, status := range pod.Status.ContainerStatuses {
				if status.RestartCount > 0 {
					m.t.Fatal("the agent ended:", asJSON(status))
				}
				if uid = pod.UID; uid != former && status.Ready {
					return nil
				}
			}
		}
		return fmt.Errorf("none of %d pods is", len(pods))
	})
	return uid
}

func (c *cluster) awaitTenant(m machine, lines ...string) {
	m.await("the tenant's output", func() error {
		pod := must(c.CoreV1().Pods("default").Get(m.t.Context(), "tenant", metav1.GetOptions{}))
		switch pod.Status.Phase {
		case corev1.PodPending:
			return errors.New(asJSON(pod.Status))
		case corev1.PodRunning:
		default:
			m.t.Fatal("the tenant ended:", asJSON(pod.Status))
		}
		return lacking(m.tenantLog(), lines...)
	})
}

func (c *cluster) deleteTenant(m machine) {
	pods := c.CoreV1().Pods("default")
	check(m.t, pods.Delete(m.t.Context(), "tenant", metav1.DeleteOptions{}))
	m.await("the tenant to go", func() error {
		if left := must(pods.List(m.t.Context(), metav1.ListOptions{})).Items; len(left) > 0 {
			return errors.New(asJSON(left[0].Status))
		}
		return nil
	})
	m.Must(m.t, "sh", "-c", "rm -rf /var/log/pods/default_tenant_*")
}

func (m machine) tenantLog() string {
	return m.Must(m.t, "sh", "-c", "cut -d ' ' -f 4- /var/log/pods/default_tenant_*/main/0.log")
}

func (m machine) inAgent(script string) string { return m.inContainer("agent", script) }

// inContainer runs a script in the running container of that name, as kubectl exec would.
func (m machine) inContainer(name, script string) string {
	m.t.Helper()
	return m.Must(m.t, "sh", "-ec", `ctr="$0 --namespace k8s.io"
for id in $($ctr containers list -q 'labels."io.kubernetes.container.name"=='$1); do
	if $ctr tasks list -q | grep -q $id; then exec $ctr tasks exec --exec-id "test$$" $id sh -ec "$2"; fi
done
exit 1`, inCheckout("bin/tools/containerd2/ctr"), name, script)
}
