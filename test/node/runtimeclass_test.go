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
