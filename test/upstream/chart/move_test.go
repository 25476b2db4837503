//go:build vm

package chart_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest"
)

// A ReplicaSet makes the next pod while the last still stops, and this kubelet unstages no volume that a pod of its node wants.
func TestUpstreamKubeletFollowsAVolumeThatMoves(t *testing.T) {
	node, c := startNode(t), startCluster(t)
	c.startControllers(t)
	c.install(t, string(must(os.ReadFile("testdata/values.yaml"))))
	c.runDeployments(t, node)
	m := c.joinGuest(t, "/var/lib/k0s/kubelet", testbed.Built(t, "example.tar"))
	t.Cleanup(func() { c.logEvents(t) })
	c.awaitAgent(m, "")
	must(m.NewDisk(guest.SCSI, "thin-old", 128<<20))
	c.apply(t, string(must(os.ReadFile("testdata/moving.yaml"))))
	awaitLog := func(lines ...string) {
		m.await("the writer's output", func() error {
			return lacking(m.Must(t, "sh", "-c", "cat /var/log/pods/default_writer-*/main/0.log || true"), lines...)
		})
	}
	awaitLog("Run 1 is on dm-", "tick")

	ctx, cancel := context.WithTimeout(t.Context(), guest.Patience)
	defer cancel()
	out, err := command.Run(ctx, "sh", "-c", `"$0" volume move data --pool files --kubeconfig="$1" 2>&1`, testbed.Built(t, "berth"), c.kubeconfig)
	check(t, errors.Join(err, lacking(string(out), "moved to pool files")))
	if strings.Contains(string(out), "is longer") {
		t.Errorf("the agent's container could not track the writes:\n%s", out)
	}
	awaitLog("Run 2 is on loop", "No tick is lost.")
	m.inAgent("berth check")
	c.awaitAgent(m, "") // It fails if the agent has restarted.
}
