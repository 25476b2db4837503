package eviction_test

import (
	"testing"
	"time"

	"berth.io/berth/kubelet/internal/eviction"
)

const (
	inCluster, alone = false, true

	minute     = time.Minute
	bestEffort = "containers: [{name: c}]"
)

func requesting(list string) string {
	return "containers: [{name: c, resources: {requests: {" + list + "}}}]"
}

func static(p *eviction.Pod)   { p.Static = true }
func finished(p *eviction.Pod) { p.Stage = eviction.Finished }
func old(p *eviction.Pod)      { p.Ran = true }

func TestPodsOverTheirRequestsGoFirstThenByPriorityThenByExcess(t *testing.T) {
	simulate(t, inCluster, func(n *node) {
		n.add("within", requesting("memory: 2Gi")+", priority: -5", use{memory: gi})
		n.add("important", bestEffort+", priority: 100", use{memory: 900 * mi})
		n.add("slightly", requesting("memory: 700Mi"), use{memory: 800 * mi})
		n.add("far", bestEffort, use{memory: 200 * mi})
		n.add("tiny", bestEffort, use{memory: mi})
		n.add("static", bestEffort, use{memory: gi}, static)
		n.add("critical", bestEffort+", priority: 2000000000", use{memory: gi})
		n.add("named", bestEffort+", priorityClassName: system-node-critical", use{memory: gi})
		n.leaveMemory(100 * mi)
		n.expect(minute, "", "")
		for _, next := range []string{"far", "slightly", "important", "within", ""} {
			n.leaveMemory(50 * mi)
			n.expect(minute, next, "MemoryPressure")
		}
		n.said("the node is low on memory, with 50Mi free of the 100Mi that it keeps; the pod was using 800Mi, and requests 700Mi")
	})
}

func TestNoPodIsEvictedForAShortageThatEndedWhileItWasMeasured(t *testing.T) {
	simulate(t, inCluster, func(n *node) {
		n.add("database", bestEffort, use{memory: gi})
		n.change(func() { n.relief = true })
		n.leaveMemory(50 * mi)
		n.expect(minute, "", "MemoryPressure")
	})
}

func TestPressureOutlastsTheShortageByThePeriod(t *testing.T) {
	simulate(t, inCluster, func(n *node) {
		for range 3 {
			n.leaveMemory(50 * mi)
			n.expect(minute, "", "MemoryPressure")
			n.leaveMemory(gi)
			n.expect(4*minute+50*time.Second, "", "MemoryPressure")
		}
		n.expect(20*time.Second, "", "")
		if n.changes != 2 {
			t.Errorf("the pressure changed %d times", n.changes)
		}
	})
}

func TestWhichPodsAreAdmittedUnderPressure(t *testing.T) {
	simulate(t, inCluster, func(n *node) {
		pods := []struct {
			spec         string
			memory, disk bool
		}{
			{bestEffort, false, false},
			{requesting("ephemeral-storage: 1Gi"), false, false},
			{requesting("cpu: 10m"), true, false},
			{bestEffort + ", tolerations: [{operator: Exists}]", true, false},
			{bestEffort + ", tolerations: [{key: node.kubernetes.io/memory-pressure, effect: NoSchedule}]", true, false},
			{bestEffort + ", tolerations: [{key: other, operator: Exists}, {operator: Exists, effect: NoExecute}]", false, false},
			{bestEffort + ", priority: 2000001000", true, true},
		}
		admits := func(spec string, want bool) {
			t.Helper()
			if err := n.Admit(newPod(t, "p", spec)); (err == nil) != want {
				t.Errorf("%s: %v", spec, err)
			}
		}
		admits(bestEffort, true)
		n.leaveMemory(0)
		n.expect(minute, "", "MemoryPressure")
		for _, pod := range pods {
			admits(pod.spec, pod.memory)
		}
		n.leaveDisk(0)
		n.expect(minute, "", "MemoryPressure DiskPressure")
		for _, pod := range pods {
			admits(pod.spec, pod.disk)
		}
	})
}

func TestImagesGoFirstThenFinishedPodsThenRunningOnes(t *testing.T) {
	simulate(t, inCluster, func(n *node) {
		n.change(func() { n.images = 4 })
		n.add("database", bestEffort, use{logs: 50 * mi, layer: mi})
		n.add("report", bestEffort, use{logs: mi}, finished)
		n.add("build", bestEffort, use{layer: 2 * gi}, finished)
		n.add("cache", bestEffort, use{scratch: gi, layer: 5 * gi})
		n.add("later", requesting("ephemeral-storage: 9Gi"), use{scratch: 8 * gi})
		n.leaveDisk(15 * gi)
		n.expect(minute, "", "")
		n.leaveDisk(14 * gi)
		n.expect(minute, "image, image, image", "")
		n.leaveDisk(9 * gi)
		n.expect(minute, "image", "")
		n.leaveDisk(6 * gi)
		n.expect(minute, "remains of build, cache", "DiskPressure")
		n.said("the node is low on disk space at /kubelet, with 8Gi free of the 10Gi that it keeps; the pod was using 6Gi, and requests 0")
		n.leaveDisk(0)
		n.expect(6*minute, "later", "DiskPressure")
	})
}

func TestAFilesystemOfLogsCostsOnlyFinishedPodsTheirLogs(t *testing.T) {
	simulate(t, inCluster, func(n *node) {
		n.change(func() { n.logsApart = true })
		n.add("database", bestEffort, use{logs: 20 * gi})
		n.add("report", bestEffort, use{logs: 20 * gi}, finished)
		n.expect(minute, "", "")
		n.change(func() { n.others.logs = 75 * gi })
		n.expect(6*minute, "remains of report", "")
		n.leaveDisk(0)
		n.expect(minute, "", "DiskPressure")
	})
}

func TestOnlyWhatLiesOnTheShortFilesystemCounts(t *testing.T) {
	simulate(t, inCluster, func(n *node) {
		n.change(func() { n.apart, n.images = true, 1 })
		n.add("layer", bestEffort, use{layer: 50 * gi})
		n.add("scratch", bestEffort, use{scratch: 5 * gi})
		n.leaveDisk(0)
		n.expect(6*minute, "scratch", "DiskPressure")
		n.set("layer", use{layer: 95 * gi})
		n.expect(minute, "image, layer", "DiskPressure")
	})
}

func TestAPodIsEvictedForInodes(t *testing.T) {
	simulate(t, inCluster, func(n *node) {
		n.add("large", bestEffort, use{scratch: 50 * gi, files: 10})
		n.add("many", bestEffort, use{scratch: mi, files: 960_000})
		n.expect(minute, "many", "DiskPressure")
		n.said("the node is low on inodes at /kubelet, with 39990 free of the 50000 that it keeps; the pod was using 960000")
	})
}

func TestAPodOverItsOwnLimitIsEvictedWithNoPressure(t *testing.T) {
	const (
		dir   = bestEffort + ", volumes: [{name: tmp, emptyDir: {sizeLimit: 10Mi}}]"
		limit = "containers: [{name: c, resources: {limits: {ephemeral-storage: 10Mi}}}, {name: d, resources: {limits: {ephemeral-storage: 5Mi}}}]"
	)
	simulate(t, alone, func(n *node) {
		n.add("full", dir, use{scratch: 10 * mi, layer: gi})
		n.add("dir", dir, use{scratch: 11 * mi})
		n.add("static", dir, use{scratch: gi}, static)
		n.add("container", limit, use{layer: 6 * mi, logs: 6 * mi})
		n.add("within", limit, use{layer: 3 * mi, scratch: 12 * mi})
		n.add("pod", limit, use{layer: 4 * mi, scratch: 12 * mi})
		n.expect(minute, "dir, container, pod", "")
		n.said(`emptyDir "tmp" holds 11Mi, over its sizeLimit of 10Mi`)
		n.said("container c has written 12Mi of files and logs, over its ephemeral-storage limit of 10Mi")
		n.said("the pod's emptyDirs, files and logs take 16Mi, over its containers' ephemeral-storage limits of 15Mi")
	})
}

func TestAloneADiskThatOthersFillCostsNoPod(t *testing.T) {
	for name, before := range map[string]time.Duration{"from the start": 0, "later": 6 * minute} {
		t.Run(name, func(t *testing.T) {
			simulate(t, alone, func(n *node) {
				n.add("database", bestEffort, use{scratch: 20 * gi, layer: 3 * gi}, old)
				n.add("build", bestEffort, use{layer: 3 * gi}, old, finished)
				n.expect(before, "", "")
				for _, free := range []int64{32 * mi, 8 * gi, 0} {
					n.leaveDisk(free)
					n.expect(6*minute, "", "")
				}
				n.leaveDisk(300 * mi)
				n.set("database", use{scratch: 20*gi + 50*mi, layer: 3 * gi, logs: 200 * mi})
				n.expect(6*minute, "", "")
			})
		})
	}
}

func TestAloneThePodThatFillsTheDiskIsEvicted(t *testing.T) {
	simulate(t, alone, func(n *node) {
		n.add("database", bestEffort, use{scratch: 20 * gi}, old)
		n.add("slow", bestEffort, use{layer: gi}, old)
		n.leaveDisk(900 * mi)
		n.add("fast", bestEffort, use{scratch: 900 * mi})
		n.expect(minute, "fast", "DiskPressure")
		n.set("slow", use{layer: gi + 400*mi})
		n.expect(6*minute, "", "")
		n.set("slow", use{layer: gi + 500*mi})
		n.expect(minute, "slow", "DiskPressure")
	})
}

func TestAlonePodsAreEvictedForMemoryOnlyIfTheyHoldMostOfIt(t *testing.T) {
	simulate(t, alone, func(n *node) {
		n.add("database", requesting("memory: 3Gi"), use{memory: 3 * gi})
		n.leaveMemory(10 * mi)
		n.expect(6*minute, "", "")
		n.leaveMemory(2*gi + 10*mi)
		n.add("leak", bestEffort, use{memory: 2 * gi})
		n.expect(minute, "leak", "MemoryPressure")
	})
}
