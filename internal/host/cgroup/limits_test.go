package cgroup

import (
	"math"
	"testing"

	"berth.io/berth/internal/testbed"
)

func TestAPodsCgroupHasUpstreamKubeletsName(t *testing.T) {
	for driver, want := range map[Driver]string{
		Cgroupfs: "/kubepods/burstable/pod12-ab",
		Systemd:  "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod12_ab.slice",
	} {
		testbed.WantEqual(t, string(driver), Top(driver, "kubepods").Child("burstable").Child("pod12-ab").Path(), want)
	}
}

func TestLimitsAreWrittenAsTheKernelTakesThem(t *testing.T) {
	for _, c := range []struct {
		limits Limits
		want   map[string]string
	}{
		{Limits{}, map[string]string{"cpu.weight": "1", "cpu.max": "max 100000", "memory.max": "max", "memory.swap.max": "max", "pids.max": "max"}},
		{Limits{Shares: 1024, Quota: 50_000, Memory: 1 << 30, PIDs: 10, HugePages: map[int64]int64{2 << 20: 0}}, map[string]string{
			"cpu.weight": "39", "cpu.max": "50000 100000", "memory.max": "1073741824", "memory.swap.max": "0", "pids.max": "10",
			"hugetlb.2MB.max": "0", "hugetlb.2MB.rsvd.max": "0",
		}},
	} {
		got := map[string]string{}
		for _, s := range c.limits.settings() {
			got[s.file] = s.value
		}
		testbed.WantEqual(t, "the files", got, c.want)
	}
}

func TestSystemdIsNeverGivenLessCPUThanTheLimit(t *testing.T) {
	for quota, want := range map[int64]uint64{0: math.MaxUint64, 50_000: 500_000, 1_100: 20_000} {
		got := map[string]any{}
		for _, p := range (Limits{Quota: quota}).properties() {
			got[p.Name] = p.Value.Value()
		}
		testbed.WantEqual[any](t, "the quota", got["CPUQuotaPerSecUSec"], want)
	}
}
