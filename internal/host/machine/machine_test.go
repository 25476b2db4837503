package machine_test

import (
	"testing"
	"testing/fstest"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/host/machine"
	"berth.io/berth/internal/testbed"
)

func TestHugePagesAreBytesUnderKubernetesNames(t *testing.T) {
	sys := fstest.MapFS{
		"pools/hugepages-2048kB/nr_hugepages":    {Data: []byte("3\n")},
		"pools/hugepages-1048576kB/nr_hugepages": {Data: []byte("0\n")},
		"pools/other":                            {},
	}
	testbed.WantEqual(t, "the pools", machine.HugePages(sys, "pools"), map[corev1.ResourceName]int64{"hugepages-2Mi": 6 << 20, "hugepages-1Gi": 0})
	testbed.WantEqual(t, "the pools of a kernel without them", len(machine.HugePages(sys, "missing")), 0)
}
