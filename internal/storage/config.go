package storage

import (
	"cmp"
	"errors"
	"log/slog"
	"path/filepath"
	"time"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/podstate"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/rootdir"
)

// DefaultRoot is the root of a node that names none.
const DefaultRoot = rootdir.Default

// Config configures an Engine. Only Root is required.
type Config struct {
	// Root holds the ledger, the Pools in force and the links to disks.
	Root string
	// NodeID is this node's value for the topology key.
	NodeID string
	// KubeletDir holds the kubelet's pods directory. Without it no disk is granted to a pod.
	KubeletDir string
	// PluginDir holds the kubelet's device checkpoint. The default is device-plugins in KubeletDir.
	PluginDir string
	// Eviction is what file pools leave free. The default is what it last was on this root.
	Eviction *model.Eviction
	// HostRoot is the machine's /, if berth is in a container. Run then fails, to be
	// restarted, when a pool's filesystem is mounted where the container cannot see it.
	HostRoot string
	// Mirror keeps the owners of whole disks. The default is owners.json in Root.
	Mirror ledger.Mirror
	// ReservationGrace is how long a reserved disk waits for a pod that the
	// kubelet has not recorded. The default is a minute.
	ReservationGrace time.Duration
	// Inventory defaults to this machine's.
	Inventory *inventory.Inventory
	// Clustered says that other nodes may reach the same disks, so Pools take only those that Arbitrate has cleared.
	Clustered bool
	// NoDeviceMapper has lvm change metadata alone, so that logical volumes have no devices. It is for tests.
	NoDeviceMapper bool
	// Log defaults to slog's default.
	Log *slog.Logger
}

// DefaultMirror is the mirror of a root whose Config names none.
func DefaultMirror(root string) ledger.Mirror { return rootdir.At(root).Mirror() }

func (c Config) withDefaults() (_ Config, err error) {
	if c.Root == "" {
		return c, errors.New("no root directory was given")
	}
	if c.KubeletDir != "" {
		c.PluginDir = cmp.Or(c.PluginDir, filepath.Join(c.KubeletDir, "device-plugins"))
	}
	for _, path := range []*string{&c.Root, &c.KubeletDir, &c.PluginDir} {
		if *path != "" && err == nil {
			*path, err = filepath.Abs(*path)
		}
	}
	c.Log = cmp.Or(c.Log, slog.Default())
	c.ReservationGrace = cmp.Or(c.ReservationGrace, time.Minute)
	if c.Mirror == nil {
		c.Mirror = DefaultMirror(c.Root)
	}
	if c.Inventory == nil {
		c.Inventory = inventory.New(inventory.Options{Log: c.Log})
	}
	return c, err
}

// host has yet to learn the root's identity. It needs withDefaults.
func (c Config) host() disks.Host {
	boot := files.Text("/proc/sys/kernel/random/boot_id") // Without it, every boot counts as this one.
	return disks.Host{
		Root: rootdir.At(c.Root), NodeID: c.NodeID, Boot: boot, Clustered: c.Clustered, Inventory: c.Inventory, Log: c.Log,
		Guards: guards.New(c.Inventory.Host(), c.Root),
		Kubelet: podstate.Kubelet{
			Dir: c.KubeletDir, PluginDir: c.PluginDir, LikelyDir: cmp.Or(c.KubeletDir, filepath.Join(c.Root, "kubelet")), Host: c.Inventory.Host(),
		},
	}
}

// identify returns the host with the root's identity, and writes nothing.
func (c Config) identify() (host disks.Host, err error) {
	host = c.host()
	host.Root, err = rootdir.Identify(c.Root, file.FormerPath)
	return host, err
}
