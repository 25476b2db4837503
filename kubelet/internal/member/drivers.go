package member

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/kube"
	"berth.io/berth/kubelet/internal/csiclient"
)

// reportDrivers labels the Node with its CSI drivers' topology, and then lists
// them in the CSINode. One that has yet to register again after a restart stays listed.
func (m *Member) reportDrivers(ctx context.Context, node *corev1.Node) error {
	infos, failure := m.kubelet.Drivers(ctx)
	labels := map[string]string{}
	var drivers []storagev1.CSINodeDriver
	for _, info := range infos {
		if err := contradicts(info, node); err != nil {
			failure = errors.Join(failure, err)
			continue
		}
		maps.Copy(labels, info.Topology)
		driver := storagev1.CSINodeDriver{Name: info.Name, NodeID: info.NodeID, TopologyKeys: slices.Sorted(maps.Keys(info.Topology))}
		if info.MaxVolumes > 0 {
			driver.Allocatable = &storagev1.VolumeNodeResources{Count: new(int32(min(info.MaxVolumes, 1<<31-1)))}
		}
		drivers, m.drivers[info.Name] = append(drivers, driver), true
		m.askAgain(ctx, info.Name)
	}
	if _, err := m.mark(ctx, node, labels, map[string]string{nodeIDsAnnotation: m.nodeIDs(node, drivers)}); err != nil {
		return err
	}
	return errors.Join(failure, m.listDrivers(ctx, node, drivers))
}

// nodeIDsAnnotation repeats the CSINode's IDs, for the attachers and drivers that still look there.
const nodeIDsAnnotation = "csi.volume.kubernetes.io/nodeid"

// nodeIDs returns that annotation's value.
func (m *Member) nodeIDs(node *corev1.Node, drivers []storagev1.CSINodeDriver) string {
	var stored map[string]string
	_ = json.Unmarshal([]byte(node.Annotations[nodeIDsAnnotation]), &stored) // One that is missing or unreadable starts afresh.
	ids := map[string]string{}
	for name, id := range stored {
		if !m.drivers[name] {
			ids[name] = id
		}
	}
	for _, driver := range drivers {
		ids[driver.Name] = driver.NodeID
	}
	text, _ := json.Marshal(ids) // Strings always can be.
	return string(text)
}

// askAgain schedules the next report, if the driver's limit of volumes can change.
func (m *Member) askAgain(ctx context.Context, name string) {
	if driver, err := m.CSIDriver(ctx, name); err == nil && driver.Spec.NodeAllocatableUpdatePeriodSeconds != nil {
		m.nodeWork.AddAfter(driversKey, time.Duration(min(*driver.Spec.NodeAllocatableUpdatePeriodSeconds, 1<<31))*time.Second)
	}
}

// contradicts keeps a driver from moving a node, and with it the volumes that are there.
func contradicts(info csiclient.Info, node *corev1.Node) error {
	for key, value := range info.Topology {
		if has, labelled := node.Labels[key]; labelled && has != value {
			return fmt.Errorf("CSI driver %s gives %s=%s, and the Node has %s", info.Name, key, value, has)
		}
	}
	return nil
}

func (m *Member) listDrivers(ctx context.Context, node *corev1.Node, drivers []storagev1.CSINodeDriver) error {
	stored, err := m.Client.CSINodes.Get(ctx, m.Name)
	if apierrors.IsNotFound(err) {
		_, err = m.Client.CSINodes.Create(ctx, &storagev1.CSINode{
			ObjectMeta: metav1.ObjectMeta{Name: m.Name, OwnerReferences: kube.OwnedBy(node)}, Spec: storagev1.CSINodeSpec{Drivers: drivers},
		})
		return err
	}
	if err != nil {
		return err
	}
	in := func(list []storagev1.CSINodeDriver, d storagev1.CSINodeDriver) bool {
		return slices.ContainsFunc(list, func(other storagev1.CSINodeDriver) bool { return equality.Semantic.DeepEqual(d, other) })
	}
	kept := slices.DeleteFunc(slices.Clone(stored.Spec.Drivers), func(d storagev1.CSINodeDriver) bool { return m.drivers[d.Name] && !in(drivers, d) })
	added := slices.DeleteFunc(drivers, func(d storagev1.CSINodeDriver) bool { return in(kept, d) })
	// An entry cannot be changed, only removed and then added.
	for _, next := range [][]storagev1.CSINodeDriver{kept, slices.Concat(kept, added)} {
		if len(next) != len(stored.Spec.Drivers) || !equality.Semantic.DeepEqual(stored.OwnerReferences, kube.OwnedBy(node)) {
			stored.Spec.Drivers, stored.OwnerReferences = next, kube.OwnedBy(node)
			if stored, err = m.Client.CSINodes.Update(ctx, stored); err != nil {
				return err
			}
		}
	}
	return nil
}
