//go:build vm

package addons_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest"
	"berth.io/berth/test/upstream/controlplane"
	"berth.io/berth/test/upstream/joined"
)

const (
	nodeIP                    = "10.0.2.15"
	kubeletPort, exporterPort = 10250, 9100
)

// node is a guest that joins the cluster.
type node struct {
	*guest.Guest
	cluster
	t *testing.T
}

func (c cluster) bootGuest(t *testing.T) node {
	n := node{guest.Start(t), c, t}
	t.Cleanup(n.explainFailure)

	// The API server calls the kubelet at the Node's address, and QEMU answers on the loopback interface.
	check(t, n.Forward(kubeletPort))
	check(t, n.Forward(exporterPort))
	testbed.Command(t, "ip", "route", "replace", "local", nodeIP, "dev", "lo", "src", "127.0.0.1")
	testbed.Command(t, "iptables", "--table", "nat", "--append", "OUTPUT", "--destination", nodeIP, "--jump", "REDIRECT")
	return n
}

// join starts berth.service, with a bootstrap token and every image.
func (n node) join() {
	t := n.t
	flags := "--cluster-dns " + clusterDNS
	for _, archive := range append(writeImages(t), testbed.Built(t, "postgres.tar")) {
		flags += " --image-archive " + must(n.Share(archive))
	}
	token := n.Plane.Bearer(joined.BootstrapToken)
	token.Host = "https://" + n.endpoint
	n.Must(t, "sh", must(n.Share("testdata/join.sh")), guest.Host, must(n.Share(controlplane.Kubeconfig(t, token))), flags)
}

func (n node) explainFailure() {
	if !n.t.Failed() {
		return
	}
	n.t.Log(n.Kubectl("", "get", "nodes,pods,pvc,events", "--all-namespaces", "--output=wide"))
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	n.t.Log(n.Output(ctx, "sh", "-c", "journalctl --unit=berth --lines=100; tail -n 20 /var/lib/berth/containerd/*.log /var/log/pods/*/*/*"))
}

func (n node) await(what string, condition func() error) {
	n.t.Helper()
	guest.Await(n.t, what, condition)
}

// awaitPods returns the IDs of the cluster's containers, once that many pods are ready with none of the former ones.
func (n node) awaitPods(count int, former map[string]bool) (containers map[string]bool) {
	n.t.Helper()
	n.await(fmt.Sprint(count, " pods to be ready"), func() error {
		containers = map[string]bool{}
		var waiting []string
		pods := must(n.Admin.CoreV1().Pods("").List(n.t.Context(), metav1.ListOptions{})).Items
		for _, pod := range pods {
			if pod.Status.Phase == corev1.PodFailed && pod.DeletionTimestamp == nil {
				n.t.Fatalf("%s has failed: %s: %s", pod.Name, pod.Status.Reason, pod.Status.Message)
			}
			// Each pod has one container.
			if statuses := pod.Status.ContainerStatuses; len(statuses) == 1 && statuses[0].Ready && !former[statuses[0].ContainerID] {
				containers[statuses[0].ContainerID] = true
			} else {
				waiting = append(waiting, pod.Name)
			}
		}
		if len(pods) != count || len(waiting) > 0 {
			return fmt.Errorf("of %d pods, these are not: %s", len(pods), strings.Join(waiting, ", "))
		}
		return nil
	})
	return containers
}
