//go:build root

package containerd

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/base/command"
)

func TestARepairRemovesTheHostPortsOfItsOwnPodsOnly(t *testing.T) {
	succeed := func(output []byte, err error) string {
		t.Helper()
		if err != nil {
			t.Fatal(string(output), err)
		}
		return string(output)
	}
	const isolated = "BERTH_TEST_OWN_NETWORK"
	if os.Getenv(isolated) == "" {
		succeed(command.Call{Env: []string{isolated + "=1"}}.Run(t.Context(), "unshare", "--net", os.Args[0], "-test.run=^"+t.Name()+"$"))
		return
	}
	plugins, err := PluginDirectory()
	succeed(nil, err)
	forward := func(sandbox string, port int) (rules string) {
		succeed(command.Call{
			Env: []string{"CNI_COMMAND=ADD", "CNI_CONTAINERID=" + sandbox, "CNI_NETNS=/none", "CNI_IFNAME=eth0", "CNI_PATH=" + plugins},
			Input: fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": "pods", "type": "portmap", "snat": false,
				"runtimeConfig": {"portMappings": [{"hostPort": %d, "containerPort": 80, "protocol": "tcp"}]},
				"prevResult": {"cniVersion": "1.0.0", "ips": [{"address": "192.0.2.2/24"}]}}`, port),
		}.Run(t.Context(), filepath.Join(plugins, "portmap")))
		return succeed(command.Run(t.Context(), "iptables", "-t", "nat", "-S"))
	}
	before := forward("another", 8080)
	if rules := forward("own", 8081); !strings.Contains(rules, "8081") {
		t.Fatalf("the rules are:\n%s", rules)
	}
	dir := t.TempDir()
	for _, path := range []string{criSandboxes + "/own", snapshotter + "/snapshots/1"} {
		succeed(nil, os.MkdirAll(filepath.Join(dir, "root", path), 0o700))
	}
	_, err = Repair(t.Context(), Config{Dir: dir, Log: slog.New(slog.DiscardHandler)})
	succeed(nil, err)
	if after := succeed(command.Run(t.Context(), "iptables", "-t", "nat", "-S")); after != before {
		t.Errorf("the rules are:\n%s\nand not:\n%s", after, before)
	}
}
