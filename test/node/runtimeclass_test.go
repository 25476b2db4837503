package node_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed/berthnode"
)

func runtimeClass(name, fields string) string {
	return "---\n{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: " + name + "}, " + fields + "}\n"
}

func TestARuntimeClassChoosesThePodsRuntime(t *testing.T) {
	crun, err := command.Find("crun")
	check(t, err)
	dir := t.TempDir()
	calls, program := filepath.Join(dir, "calls"), filepath.Join(dir, "crun")
	check(t, os.WriteFile(program, []byte("#!/bin/sh\necho \"$@\" >> "+calls+"\nexec "+crun+" \"$@\"\n"), 0o700))
	b := berthnode.New(t).Start("--runtime-handler=logged=" + program)
	b.Apply(runtimeClass("watched", "handler: logged") + pod("classed", "runtimeClassName: watched", only(idle)) + pod("plain", only(idle)))
	for name, want := range map[string]bool{"classed": true, "plain": false} {
		id := strings.TrimPrefix(b.AwaitPod(name, podspec.Ready).Status.ContainerStatuses[0].ContainerID, "containerd://")
		seen, err := os.ReadFile(calls)
		check(t, err)
		equal(t, "the handler ran "+name, strings.Contains(string(seen), id), want)
	}

	fails(t, b.Run(runtimeClass("watched", "handler: crun"), "apply", "-f", "-"), 2, "handler: the field cannot change")
	classed := pod("p", "runtimeClassName: other", only(idle))
	fails(t, b.Run(classed, "apply", "-f", "-"), 2, "spec.runtimeClassName: RuntimeClass other does not exist")
	b.MustWith(runtimeClass("other", "handler: crun, scheduling: {nodeSelector: {gpu: large}}")+classed, "apply", "-f", "-")
	b.AwaitPod("p", func(pod *corev1.Pod) bool { return pod.Status.Reason == corev1.PodReasonUnschedulable })
	b.MustWith(runtimeClass("other", "handler: crun, overhead: {podFixed: {cpu: 9999}}")+classed, "apply", "-f", "-")
	b.AwaitPod("p", func(pod *corev1.Pod) bool { return pod.Status.Reason == "OutOfcpu" })
	b.Must("delete", "runtimeclass", "other")
}

func TestAPodStopsGracefullyThoughItsRuntimeIsGoneOrFails(t *testing.T) {
	crun, err := command.Find("crun")
	check(t, err)
	dir := t.TempDir()
	gone, deaf := filepath.Join(dir, "gone"), filepath.Join(dir, "deaf")
	check(t, os.Symlink(crun, gone))
	check(t, os.WriteFile(deaf, []byte("#!/bin/sh\ncase \"$*\" in *' kill '*' 15') exit 1; esac\nexec "+crun+" \"$@\"\n"), 0o700))
	b := berthnode.New(t).Start("--runtime-handler=gone="+gone, "--runtime-handler=deaf="+deaf)
	manifests := runtimeClass("gone", "handler: gone") + runtimeClass("deaf", "handler: deaf")
	pods := map[string]string{"deleted": "gone", "kept": "gone", "refused": "deaf"}
	for name, class := range pods {
		manifests += pod(name, "runtimeClassName: "+class, "volumes: [{name: h, hostPath: {path: "+dir+"}}]",
			only("trap 'touch /h/"+name+"; exit' TERM; echo trapped; sleep 9999 & wait", "volumeMounts: [{name: h, mountPath: /h}]"))
	}
	b.Apply(manifests)
	for name := range pods {
		eventuallyPrints(t, b, []string{"logs", name}, "trapped")
	}
	check(t, os.Remove(gone))
	b.Must("delete", "pod", "deleted", "refused")
	log, err := os.ReadFile(filepath.Join(b.Root, "containerd", "containerd.log"))
	check(t, err)
	contains(t, string(log), "the OCI runtime failed to kill container")
	b.Stop()
	for name := range pods {
		_, err := os.Stat(filepath.Join(dir, name))
		check(t, err)
	}
}

func TestAnUnknownHandlerIsExplained(t *testing.T) {
	b := berthnode.New(t).Start()
	b.MustWith(runtimeClass("c", "handler: absent")+pod("p", "runtimeClassName: c", only(idle)), "apply", "-f", "-")
	eventuallyPrints(t, b, []string{"why", "p"}, "--runtime-handler absent=PATH")
}
