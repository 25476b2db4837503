// Package checkpoint reads and writes kubelet_internal_checkpoint, the file in
// which a kubelet records which container holds which device. The format is
// upstream's, so either kubelet can take over from the other. It never decides
// who gets a device.
package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"k8s.io/utils/dump"

	"berth.io/berth/internal/base/spare"
)

const (
	// FileName is the checkpoint's name in the device plugin directory.
	FileName = "kubelet_internal_checkpoint"
	// NoNUMANode is the key of devices whose plugin reports no topology.
	NoNUMANode = -1

	maxSize = 256 << 20
)

// Grant is what one container holds of one resource.
type Grant struct {
	Pod       types.UID
	Container string
	Resource  string
	Devices   DevicesPerNUMA
	// Response is the plugin's answer to Allocate, replayed at every start.
	Response *pluginapi.ContainerAllocateResponse
}

// ByPath says whether the devices are of those that are configured by path or USB id, whose IDs are SHA-1 sums.
func (g Grant) ByPath() bool {
	ids := g.Devices.IDs()
	return len(ids) > 0 && !slices.ContainsFunc(ids, func(id string) bool { return len(id) != 40 || strings.Trim(id, "0123456789abcdef") != "" })
}

// DevicesPerNUMA lists device IDs under each NUMA node that they are close to.
type DevicesPerNUMA map[int64][]string

// IDs returns each device once, sorted.
func (d DevicesPerNUMA) IDs() []string {
	var ids []string
	for _, some := range d {
		ids = append(ids, some...)
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// PodDevicesEntry is a Grant as stored. Upstream's checksum covers Go's names
// for things, so this package, DevicesPerNUMA, this type, checkpointData and
// their fields must all keep their names and order.
type PodDevicesEntry struct {
	PodUID        string
	ContainerName string
	ResourceName  string
	DeviceIDs     DevicesPerNUMA
	AllocResp     []byte
}

type checkpointData struct {
	PodDeviceEntries  []PodDevicesEntry
	RegisteredDevices map[string][]string
}

func (d checkpointData) checksum() uint64 {
	hash := fnv.New32a()
	_, _ = io.WriteString(hash, dump.ForHash(d)) // A hash never fails to write.
	return uint64(hash.Sum32())
}

type file struct {
	Data     checkpointData
	Checksum uint64
}

// Read returns the grants recorded in the plugin directory dir. If no kubelet
// has written there, the error is fs.ErrNotExist. No error proves that a device is free.
func Read(dir string) ([]Grant, error) {
	grants, _, err := ReadAll(dir)
	return grants, err
}

// ReadAll is Read, and also returns the resources that plugins are known to have registered.
func ReadAll(dir string) (grants []Grant, resources []string, _ error) {
	path := filepath.Join(dir, FileName)
	f, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxSize+1))
	if err != nil {
		return nil, nil, err
	}
	if grants, resources, err = decode(data); err != nil {
		return nil, nil, fmt.Errorf("%s is corrupt: %w", path, err)
	}
	return grants, resources, nil
}

// Check says what is wrong with a checkpoint's content.
func Check(data []byte) error {
	_, _, err := decode(data)
	return err
}

func decode(data []byte) (grants []Grant, resources []string, _ error) {
	if len(data) > maxSize {
		return nil, nil, fmt.Errorf("it is larger than %d MiB", maxSize>>20)
	}
	var stored file
	if err := json.Unmarshal(data, &stored); err != nil {
		return nil, nil, err
	}
	if stored.Checksum != stored.Data.checksum() {
		return nil, nil, errors.New("its checksum does not match")
	}
	for _, e := range stored.Data.PodDeviceEntries {
		response := new(pluginapi.ContainerAllocateResponse)
		if err := proto.Unmarshal(e.AllocResp, response); err != nil {
			return nil, nil, fmt.Errorf("pod %s, container %s: %w", e.PodUID, e.ContainerName, err)
		}
		grants = append(grants, Grant{types.UID(e.PodUID), e.ContainerName, e.ResourceName, e.DeviceIDs, response})
	}
	return grants, slices.Sorted(maps.Keys(stored.Data.RegisteredDevices)), nil
}

// Write replaces the checkpoint in dir and its spare copy, durably. Resources are registered besides those of the grants.
func Write(dir string, grants []Grant, resources ...string) error {
	stored := file{Data: checkpointData{RegisteredDevices: map[string][]string{}}}
	for _, resource := range resources {
		stored.Data.RegisteredDevices[resource] = []string{}
	}
	for _, g := range grants {
		response, err := proto.Marshal(g.Response)
		if err != nil {
			return fmt.Errorf("pod %s, container %s: %w", g.Pod, g.Container, err)
		}
		stored.Data.PodDeviceEntries = append(stored.Data.PodDeviceEntries,
			PodDevicesEntry{string(g.Pod), g.Container, g.Resource, g.Devices, response})
		// Upstream reads back only the names, so the cost of a write need not
		// grow with the number of devices on offer.
		stored.Data.RegisteredDevices[g.Resource] = []string{}
	}
	stored.Checksum = stored.Data.checksum()
	data, err := json.Marshal(stored)
	if err != nil {
		return err
	}
	return spare.Write(filepath.Join(dir, FileName), data)
}
