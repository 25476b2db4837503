package containerd

import (
	"encoding/json"
	"net/netip"
	"testing"

	"berth.io/berth/internal/testbed"
)

func TestOnlyABridgesConfigurationRecordsASubnet(t *testing.T) {
	subnet := netip.MustParsePrefix("10.9.8.0/24")
	for network, want := range map[Network]netip.Prefix{Bridge: subnet, None: {}, Machine: {}} {
		d := &Daemon{Config: Config{Dir: t.TempDir(), Network: network, Subnet: subnet}}
		list, err := d.networkConfig()
		testbed.Check(t, err, d.write("cni/berth.conflist", list, 0o600))
		if got := d.lastSubnet(); got != want || !json.Valid(list) {
			t.Errorf("%s: got %v from %s", network, got, list)
		}
	}
}
