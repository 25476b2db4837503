//go:build vm

package vm

import (
	"fmt"
	"regexp"
	"testing"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest"
)

const nvmePool = `{"apiVersion": "berth.io/v1alpha1", "kind": "Pool", "metadata": {"name": "p"}, "spec": {"disks": {"type": "NVMe", "serial": "smart"}, "whole": {}}}`

func TestTheAgentReadsAnNVMeDrivesSMARTReport(t *testing.T) {
	g := guest.Start(t)
	_, err := g.NewDisk(guest.NVMe, "smart", 64<<20)
	must(t, err)
	g.Must(t, "sh", "-c", `echo "$0" >/tmp/pool.json; mkdir /tmp/kubelet
		berth agent --node-name guest --root /tmp/root --kubelet-dir /tmp/kubelet --pools /tmp/pool.json --listen 127.0.0.1:8080 >/tmp/log 2>&1 &`, nvmePool)
	healthy := regexp.MustCompile(`(?s)berth_disk_failing{[^}]*} 0\n.*berth_disk_smart_known{[^}]*} 1\n.*berth_disk_temperature_celsius{[^}]*} [1-9]\d\n`)
	testbed.Eventually(t, func() error {
		page, err := g.Output(t.Context(), "sh", "-c", "busybox wget -qO- http://127.0.0.1:8080/metrics | grep ^berth_disk; cat /tmp/log")
		if err == nil && !healthy.MatchString(page) {
			return fmt.Errorf("the drive is not known to be healthy:\n%s", page)
		}
		return err
	})
}
