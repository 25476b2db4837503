// Package csiclient knows which CSI drivers are registered, and makes the
// standard node calls to them. It never touches a path itself.
package csiclient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/validation"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/kubelet/internal/registry"
)

const registerTimeout = 10 * time.Second

// Drivers is the registry.Handler for plugins of type CSIPlugin.
type Drivers struct {
	// Alias, if it is set before any driver registers, applies to the paths in all their calls.
	Alias    Alias
	onChange func()

	mu sync.Mutex
	// registered is oldest first. A name appears twice while a driver is upgraded.
	registered []*Driver
}

// NewDrivers returns an empty set. It calls onChange, which must not block, after a driver has come or gone.
func NewDrivers(onChange func()) *Drivers { return &Drivers{onChange: onChange} }

// Register connects to the plugin and learns what it can do.
func (d *Drivers) Register(ctx context.Context, plugin registry.Plugin) error {
	if problems := validation.IsDNS1123Subdomain(strings.ToLower(plugin.Name)); len(problems) > 0 {
		return fmt.Errorf("CSI driver name %q: %s", plugin.Name, problems[0])
	}
	if !slices.ContainsFunc(plugin.Versions, isVersion1) {
		return fmt.Errorf("CSI driver %s offers versions %q, and 1.x is needed", plugin.Name, plugin.Versions)
	}
	conn, err := socket.GRPC(strings.TrimPrefix(plugin.Endpoint, "unix://"))
	if err != nil {
		return err
	}
	driver := &Driver{plugin: plugin, conn: conn, node: csi.NewNodeClient(conn), alias: d.Alias}
	ctx, cancel := context.WithTimeout(ctx, registerTimeout)
	defer cancel()
	reply, err := driver.node.NodeGetCapabilities(ctx, &csi.NodeGetCapabilitiesRequest{}, grpc.WaitForReady(true))
	if err != nil {
		return errors.Join(driver.failed("NodeGetCapabilities", err), conn.Close())
	}
	for _, capability := range reply.GetCapabilities() {
		driver.capabilities = append(driver.capabilities, capability.GetRpc().GetType())
	}
	d.mu.Lock()
	d.registered = append(d.registered, driver)
	d.mu.Unlock()
	d.onChange()
	return nil
}

func isVersion1(version string) bool {
	major, _, _ := strings.Cut(strings.TrimPrefix(version, "v"), ".")
	return major == "1"
}

// Deregister forgets the plugin. Another socket of the same driver stays in use.
func (d *Drivers) Deregister(plugin registry.Plugin) {
	d.mu.Lock()
	d.registered = slices.DeleteFunc(d.registered, func(driver *Driver) bool {
		gone := driver.plugin.Socket == plugin.Socket
		if gone {
			_ = driver.conn.Close() // It fails only when already closed.
		}
		return gone
	})
	d.mu.Unlock()
	d.onChange()
}

// Get returns the driver of that name that registered last.
func (d *Drivers) Get(name string) (*Driver, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, driver := range slices.Backward(d.registered) {
		if driver.plugin.Name == name {
			return driver, nil
		}
	}
	return nil, fmt.Errorf("waiting for CSI driver %s to register", name)
}

// Info is what a driver says of its node.
type Info struct {
	Name, NodeID string
	Topology     map[string]string
	// MaxVolumes is zero for no limit.
	MaxVolumes int64
}

// Infos asks every driver. It returns the answers of those that did not fail.
func (d *Drivers) Infos(ctx context.Context) (infos []Info, failure error) {
	d.mu.Lock()
	drivers := slices.Clone(d.registered)
	d.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, registerTimeout)
	defer cancel()
	for _, driver := range slices.Backward(drivers) {
		if slices.ContainsFunc(infos, func(info Info) bool { return info.Name == driver.plugin.Name }) {
			continue
		}
		reply, err := driver.node.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
		if failure = errors.Join(failure, driver.failed("NodeGetInfo", err)); err == nil {
			infos = append(infos, Info{driver.plugin.Name, reply.GetNodeId(), reply.GetAccessibleTopology().GetSegments(), reply.GetMaxVolumesPerNode()})
		}
	}
	return infos, failure
}
