package joined_test

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/test/upstream/joined"
)

func aNodeRegistersAndMayWriteOnlyItsOwn(s *scene) {
	s.awaitOutput([]string{"describe", "node", s.a.Name}, "rack=one", v1alpha1.TopologyKey+"=node-a", "berth.io/fuse", "containerd://", s.a.IP, "HolderIdentity:  node-a")
	s.awaitOutput([]string{"get", "csinode", s.a.Name, "--output=jsonpath={.spec.drivers}"}, v1alpha1.CSIDriverName, v1alpha1.TopologyKey)
	s.awaitOutput([]string{"describe", "node", s.b.Name}, "example.com/role=db:PreferNoSchedule")
	s.kubectl("taint", "node", s.b.Name, "example.com/role-") // The later scenes want both nodes alike.

	own := must(kube.New(s.Plane.User(s, "system:node:node-a", "system:nodes")))
	s.eventually(func() error {
		other, err := s.API.NodeStorages.Get(s.Context(), s.b.Name)
		if err == nil {
			_, err = own.NodeStorages.UpdateStatus(s.Context(), other)
		}
		if !apierrors.IsForbidden(err) || !strings.Contains(err.Error(), "only the objects of that node") {
			return fmt.Errorf("node-a's write of node-b's storage gave: %w", err)
		}
		return nil
	})
}

func aStaticPodHasAMirror(s *scene) {
	const name = "static-node-a"
	file := filepath.Join(s.manifests, "static.yaml")
	say := func(word string) *corev1.Pod {
		s.write(file, s.expand(`{apiVersion: v1, kind: Pod, metadata: {name: static, namespace: SCENE},
  spec: {containers: [{name: c, IMAGE, command: [sh, -c, 'echo `+word+`; IDLE']}]}}`))
		s.awaitOutput([]string{"logs", name}, word)
		return s.awaitReady(name)
	}
	first := say("one")
	s.check(s.API.Pods.Delete(s.Context(), first))
	again := s.await(name, func(pod *corev1.Pod) bool { return pod.UID != first.UID && podspec.Ready(pod) })
	if containerOf(again) != containerOf(first) {
		s.Error("deleting the mirror pod restarted the static pod")
	}
	second := say("two")

	s.write(file, "")
	s.awaitLog(s.a, "holds no Pod")
	s.write(file, "kind: [")
	s.a.Kill()
	s.a.Start()
	s.awaitLog(s.a, "leaving a file's static pods as they are")
	s.awaitOutput([]string{"exec", name, "--", "echo", "alive"}, "alive")
	if containerOf(say("two")) != containerOf(second) {
		s.Error("a restart with a faulty file replaced the static pod")
	}
	s.check(os.Remove(file))
	s.awaitGone(name)
}

func containerOf(pod *corev1.Pod) string { return pod.Status.ContainerStatuses[0].ContainerID }

func (s *scene) awaitLog(node *joined.Node, text string) {
	s.Helper()
	s.eventually(func() error {
		if !strings.Contains(node.WholeLog(), text) {
			return fmt.Errorf("berth logs:\n%s", node.Log())
		}
		return nil
	})
}

func (s *scene) awaitGone(name string) {
	s.Helper()
	s.eventually(func() error {
		if pod := must(s.API.Pods.In(s.name).Find(s.Context(), name)); pod != nil {
			return fmt.Errorf("pod %s is still there: %+v", name, pod.Status)
		}
		return nil
	})
}

func aNodeThatStartsBeforeItsRouteKeepsItsAddress(s *scene) {
	route := func(verb string) { s.check(s.b.Command("ip", "route", verb, "default", "via", joined.Gateway).Run()) }
	s.b.Kill()
	route("delete")
	defer route("add")
	s.b.Start()
	s.pod("early", s.b, `containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE']}]`)
	if address := s.awaitReady("early").Status.HostIP; address != s.b.IP {
		s.Errorf("the node's address is %s, want %s", address, s.b.IP)
	}
	s.want(s.shell("early", "echo reached"), "reached")
}

// filePool makes a Pool on both nodes, and a class of the scene's name.
func (s *scene) filePool() {
	s.Helper()
	s.pool(`file: {directory: HERE/SCENE, size: 256Mi}`)
}

func (s *scene) pool(spec string) {
	s.Helper()
	s.apply(`{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: SCENE}, spec: {` + spec + `}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: SCENE}, provisioner: csi.berth.io, volumeBindingMode: WaitForFirstConsumer, parameters: {pool: SCENE}}`)
}

func TestANodeOutlivesItsFirstCertificate(t *testing.T) {
	c := joined.Start(t, "--cluster-signing-duration=20s")
	node := c.Join("node-a")
	node.AwaitReady(t)
	file := filepath.Join(node.KubeletDir(), "pki", "kubelet-client-current.pem")
	time.Sleep(time.Until(must(tls.LoadX509KeyPair(file, file)).Leaf.NotAfter))

	s := (&stage{Cluster: c, root: t, a: node, b: node}).newScene(t)
	s.pod("late", node, `containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE']}]`)
	s.awaitReady("late")
	s.filePool()
	s.awaitOutput([]string{"get", "nodestorage", node.Name, "--output=jsonpath={.status.pools[*].name}"}, s.name)
	if askers := strings.Fields(s.kubectl("get", "csr", "--output=jsonpath={.items[*].spec.username}")); !slices.Contains(askers, "system:node:node-a") {
		t.Errorf("certificates were requested by %q, and never by the node itself", askers)
	}
}
