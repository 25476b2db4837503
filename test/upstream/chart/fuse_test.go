//go:build vm

package chart_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/fusepod"
)

func TestUpstreamKubeletRunsFUSEWithNoPrivilegeUnderAppArmor(t *testing.T) {
	const kubeletDir = "/var/lib/kubelet"
	ctx, c := t.Context(), startCluster(t)
	c.startControllers(t)
	c.install(t, "")
	m := c.joinGuest(t, kubeletDir, testbed.Built(t, "fuse.tar"))
	t.Cleanup(func() { c.logEvents(t) })
	first := c.awaitAgent(m, "")
	c.restrictDefault(t)

	sharing := func(name, script, app string) string {
		return fusepod.Pod(name, fusepod.Volume, "terminationGracePeriodSeconds: 2",
			fusepod.Sidecars(fusepod.Container(name+"-fuse", script, fusepod.Limit, fusepod.Sidecar, fusepod.Sharing, fusepod.Mounted("/data/mnt"))),
			fusepod.Containers(fusepod.Container(name, app, fusepod.Sharing)))
	}
	c.apply(t, sharing("sound", "mkdir /tmp/source; cat /proc/sys/kernel/random/uuid > /tmp/source/run; bindfs -f /tmp/source /data/mnt; exit 1", fusepod.Idle)+
		sharing("hung", "exec fuse-tenant hang /data/mnt", "cat /data/mnt/file")+
		fusepod.Pod("deadlock", "terminationGracePeriodSeconds: 2", fusepod.Containers(
			fusepod.Container("deadlock", "mkdir /tmp/m; exec fuse-tenant deadlock /tmp/m", fusepod.Limit, fusepod.Mounted("/tmp/m")),
			// The runtime kills only the first process, which waits for a daemon whose mount is in no table.
			fusepod.Container("first-waits", "mkdir /tmp/m; fuse-tenant hang /tmp/m > /tmp/log & until [ -s /tmp/log ]; do sleep 1; done; "+
				"(until grep ignored /tmp/log; do sleep 1; done; fusermount -uz /tmp/m; touch /tmp/waits) & exec cat /tmp/m/file", fusepod.Limit,
				"startupProbe: {exec: {command: [test, -e, /tmp/waits]}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 600}"))))
	c.awaitPods(m, "deadlock", "hung", "sound")
	c.apply(t, strings.Replace(sharing("subpath", "exec fuse-tenant hang /data/mnt", fusepod.Idle),
		fusepod.Container("subpath", fusepod.Idle, fusepod.Sharing),
		fusepod.Container("subpath", fusepod.Idle, "volumeMounts: [{name: data, mountPath: /part, subPath: mnt/part}]"), 1))
	m.await("the kubelet to wait for a subPath", func() error {
		return lacking(m.Must(t, "sh", "-c", "cat /var/log/pods/default_subpath_*/*/0.log || true"), "ignored a request")
	})
	check(t, lacking(m.inContainer("sound-fuse", "cat /proc/1/attr/current /proc/1/status"), "cri-containerd.apparmor.d", "CapBnd:\t0000000000000000", "Seccomp:\t2"))
	check(t, lacking(m.Must(t, "cat", "/sys/kernel/security/apparmor/profiles"), "cri-containerd.apparmor.d (enforce)"))

	before := m.inContainer("sound", "cat /data/mnt/run")
	m.Must(t, "sh", "-c", "kill -KILL $(pidof bindfs)")
	var run string
	m.await("the app to see a new mount", func() error {
		if run = m.inContainer("sound", "cat /data/mnt/run 2>/dev/null || true"); run == "" || run == before {
			return fmt.Errorf("it reads %q", run)
		}
		return nil
	})
	m.await("the mounts to be listed", func() error {
		return lacking(m.inAgent("berth who"), "/data/mnt (Answering)", "/data/mnt (Hung)", "/tmp/m (Hung)")
	})

	// That listing has left probes waiting for the hung daemons, which must not keep the agent's pod from going.
	check(t, c.CoreV1().Pods(installation).DeleteCollection(ctx, metav1.DeleteOptions{}, agents))
	c.awaitAgent(m, first)
	const mountAgain = "mkdir -p /tmp/m; bindfs /tmp/source /tmp/m; cat /tmp/m/run; fusermount -u /tmp/m"
	testbed.WantEqual(t, "a new mount under the new agent", m.inContainer("sound-fuse", mountAgain), run)
	for _, name := range []string{"hung", "deadlock", "subpath"} {
		check(t, c.CoreV1().Pods("default").Delete(ctx, name, metav1.DeleteOptions{}))
	}
	c.awaitPods(m, "sound")

	// An agent that has no API server takes over.
	check(t, c.AppsV1().DaemonSets(installation).Delete(ctx, "berth-agent", metav1.DeleteOptions{}))
	check(t, c.CoreV1().Pods(installation).DeleteCollection(ctx, metav1.DeleteOptions{}, agents))
	m.awaitSilence("the chart's agent to stop", "pgrep -a '^berth$'")
	m.Must(t, "systemd-run", "berth", "agent", "--root=/var/lib/alone", "--kubelet-dir="+kubeletDir, "--node-name="+nodeName)
	testbed.WantEqual(t, "a new mount under berth agent", m.inContainer("sound-fuse", mountAgain), run)
	testbed.WantEqual(t, "the shared mount", m.inContainer("sound", "cat /data/mnt/run"), run)
	c.apply(t, sharing("later", "mkdir /tmp/source; exec bindfs -f /tmp/source /data/mnt", "touch /data/mnt/file; "+fusepod.Idle))
	c.awaitPods(m, "later", "sound")
	check(t, lacking(strings.Join(strings.Fields(m.Must(t, "berth", "who", "--root=/var/lib/alone")), " "), "default later later-fuse FUSE fuse 1 /data/mnt (Answering)"))

	check(t, c.CoreV1().Pods("default").DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
	c.awaitPods(m)
	m.awaitSilence("nothing to be left", "grep 'fuse[ .]' /proc/mounts; ls /sys/fs/fuse/connections "+kubeletDir+"/plugins/fuse.berth.io/mounts | grep '^[0-9a-f]'; pgrep -a berth-fuser")
}

// awaitPods waits until the default namespace has just those pods, in the order of their names, all ready.
func (c *cluster) awaitPods(m machine, names ...string) {
	m.await(fmt.Sprint("the pods to be ", names), func() error {
		var ready []string
		for _, pod := range must(c.CoreV1().Pods("default").List(m.t.Context(), metav1.ListOptions{})).Items {
			if !podspec.Ready(&pod) || pod.DeletionTimestamp != nil {
				return errors.New(asJSON(pod.Status))
			}
			ready = append(ready, pod.Name)
		}
		return lacking(fmt.Sprint(ready), fmt.Sprint(names))
	})
}
