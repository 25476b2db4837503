package node_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed/berthnode"
)

// workload returns a document for one that keeps pods of that spec running.
func workload(kind, name, fields, spec string) string {
	return fmt.Sprintf("---\n{apiVersion: apps/v1, kind: %s, metadata: {name: %s}, spec: {%s, selector: {matchLabels: {app: %[2]s}}, "+
		"template: {metadata: {labels: {app: %[2]s}}, spec: {%[4]s}}}}\n", kind, name, fields, spec)
}

func job(name, fields, script string) string {
	return fmt.Sprintf("---\n{apiVersion: batch/v1, kind: Job, metadata: {name: %s}, spec: {%s, template: {spec: {%s, %s}}}}\n", name, fields, once, only(script))
}

func TestWorkloads(t *testing.T) {
	node := berthnode.New(t).Start()
	shared(t, node, "a Deployment scales, updates and heals", func(t *testing.T, b *berthnode.Berth) {
		web := func(replicas, dir string) string {
			return workload("Deployment", "web", "replicas: "+replicas, only(idle, "workingDir: "+dir))
		}
		b.Apply(web("2", "/bin"))
		first := b.AwaitPod("web-0", podspec.Ready).UID
		b.Apply(web("1", "/bin"))
		eventuallyPrints(t, b, []string{"pods", "web-1"}, "no pod")
		equal(t, "the pod that stays", b.AwaitPod("web-0", podspec.Ready).UID, first)
		b.Must("delete", "pod", "web-0")
		b.AwaitPod("web-0", func(pod *corev1.Pod) bool { return pod.UID != first && podspec.Ready(pod) })
		b.Apply(web("1", "/tmp"))
		equal(t, "the new directory", b.Shell("web-0", "pwd"), "/tmp")
		b.Must("delete", "deploy/web")
		fails(t, b.Run("", "pods", "web-0"), 1)
	})
	shared(t, node, "a StatefulSet's pods keep their own claims", func(t *testing.T, b *berthnode.Berth) {
		db := func(dir string) string {
			return workload("StatefulSet", "db", "replicas: 2, serviceName: db, volumeClaimTemplates: [{metadata: {name: data}, "+
				"spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}}]",
				only(idle, "workingDir: "+dir, "volumeMounts: [{name: data, mountPath: /data}]"))
		}
		b.Apply(db("/bin"))
		b.Shell("db-1", "hostname > /data/owner")
		b.Apply(db("/tmp"))
		equal(t, "db-0", b.Shell("db-0", "pwd; ls /data"), "/tmp\nlost+found")
		b.Must("delete", "sts", "db")
		b.Apply(db("/tmp"))
		equal(t, "db-1", b.Shell("db-1", "cat /data/owner"), "db-1")
	})
	shared(t, node, "a DaemonSet has one pod", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(workload("DaemonSet", "agent", "minReadySeconds: 0", only(idle)))
		equal(t, "the pods", strings.Count(b.Must("pods"), " agent-"), 1)
	})
}

func TestRunEndsWithItsJobs(t *testing.T) {
	b := berthnode.New(t)
	output := b.MustWith(job("count", "completions: 3, parallelism: 2, completionMode: Indexed", "echo index $JOB_COMPLETION_INDEX"), run(t, "-")...)
	contains(t, output, "index 0\n", "index 1\n", "index 2\n")
	equal(t, "the runs", strings.Count(output, "index"), 3)
	fails(t, b.Run(job("doomed", "backoffLimit: 0", "false"), run(t, "-")...), 1, "job doomed failed", "backoffLimit")
}
