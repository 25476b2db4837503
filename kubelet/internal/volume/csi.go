package volume

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/kubelet/internal/csiclient"
	"berth.io/berth/kubelet/internal/mounts"
)

const contextPrefix = "csi.storage.k8s.io/"

// planCSI completes the plan of a volume that a CSI driver serves.
func (m *Manager) planCSI(ctx context.Context, p *plan, pod *corev1.Pod, inline bool) (err error) {
	source := p.pv.Spec.CSI
	if p.driver, err = m.config.Drivers.Get(source.Driver); err != nil {
		return err
	}
	object, err := m.csiDriver(ctx, source.Driver)
	if err != nil {
		return err
	}
	spec := ptr.Deref(object, storagev1.CSIDriver{}).Spec
	if err := checkLifecycle(source.Driver, spec.VolumeLifecycleModes, inline); err != nil {
		return err
	}
	p.volumeID = volumeID{Driver: source.Driver, Handle: source.VolumeHandle}
	p.Staged, p.ReadOnly = p.driver.Stages() && !inline, p.ReadOnly || source.ReadOnly
	p.SetGroup = fsGroup(pod) != nil && !p.Block && !p.ReadOnly && !p.driver.SetsGroup() && allowsGroup(spec, p.pv)
	p.stage = p.csiVolume(p.pv)
	p.stage.Group = fsGroup(pod)
	if !inline {
		if p.Attached, err = m.needsAttaching(source.Driver, object); p.Attached {
			p.stage.PublishContext, err = m.config.ControlPlane.Attachment(ctx, p.Driver, p.Handle)
		}
		if err != nil {
			return err
		}
	}
	p.publish = p.stage
	if ptr.Deref(spec.PodInfoOnMount, false) {
		p.publish.Context = withPodInfo(source.VolumeAttributes, pod, inline)
	}
	if p.Staged {
		if p.stage.Secrets, err = m.secrets(ctx, source.NodeStageSecretRef); err != nil {
			return err
		}
	}
	if p.publish.Secrets, err = m.secrets(ctx, source.NodePublishSecretRef); err != nil {
		return err
	}
	return m.addTokens(ctx, p, pod, spec)
}

// csiDriver returns nil for a driver that has no object.
func (m *Manager) csiDriver(ctx context.Context, name string) (*storagev1.CSIDriver, error) {
	object, err := m.config.Objects.CSIDriver(ctx, name)
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("read CSIDriver %s: %w", name, err)
	}
	return object, nil
}

// csiVolume is what every call says of the volume.
func (p publication) csiVolume(pv *corev1.PersistentVolume) csiclient.Volume {
	v := csiclient.Volume{
		Handle: p.Handle, Block: p.Block, FSType: pv.Spec.CSI.FSType, MountFlags: pv.Spec.MountOptions,
		Context: pv.Spec.CSI.VolumeAttributes, StagingPath: p.stagingPath(),
	}
	if len(pv.Spec.AccessModes) > 0 {
		v.AccessMode = pv.Spec.AccessModes[0]
	}
	return v
}

func checkLifecycle(driver string, modes []storagev1.VolumeLifecycleMode, inline bool) error {
	switch {
	case inline && !slices.Contains(modes, storagev1.VolumeLifecycleEphemeral):
		return fmt.Errorf("CSIDriver %s does not allow inline volumes: its volumeLifecycleModes lack Ephemeral", driver)
	case !inline && len(modes) > 0 && !slices.Contains(modes, storagev1.VolumeLifecyclePersistent):
		return fmt.Errorf("CSIDriver %s does not allow PersistentVolumes: its volumeLifecycleModes lack Persistent", driver)
	}
	return nil
}

// allowsGroup applies the driver's fsGroupPolicy.
func allowsGroup(driver storagev1.CSIDriverSpec, pv *corev1.PersistentVolume) bool {
	switch ptr.Deref(driver.FSGroupPolicy, "") {
	case storagev1.FileFSGroupPolicy:
		return len(pv.Spec.AccessModes) == 0 || pv.Spec.AccessModes[0] != corev1.ReadOnlyMany // The driver is asked for that first mode.
	case storagev1.NoneFSGroupPolicy:
		return false
	default:
		modes := pv.Spec.AccessModes
		return pv.Spec.CSI.FSType != "" && (slices.Contains(modes, corev1.ReadWriteOnce) || slices.Contains(modes, corev1.ReadWriteOncePod))
	}
}

func withPodInfo(attributes map[string]string, pod *corev1.Pod, inline bool) map[string]string {
	all := map[string]string{}
	maps.Copy(all, attributes)
	all[contextPrefix+"pod.name"] = pod.Name
	all[contextPrefix+"pod.namespace"] = pod.Namespace
	all[contextPrefix+"pod.uid"] = string(pod.UID)
	all[contextPrefix+"serviceAccount.name"] = pod.Spec.ServiceAccountName
	all[contextPrefix+"ephemeral"] = strconv.FormatBool(inline)
	return all
}

func (m *Manager) secrets(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error) {
	if ref == nil {
		return nil, nil
	}
	secret, err := m.config.Objects.Secret(ctx, ref.Namespace, ref.Name)
	if err != nil {
		return nil, fmt.Errorf("read Secret %s/%s: %w", ref.Namespace, ref.Name, err)
	}
	values := make(map[string]string, len(secret.Data))
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, nil
}

// addTokens gives the publishing call the pod's tokens that the driver asks for, by audience.
func (m *Manager) addTokens(ctx context.Context, p *plan, pod *corev1.Pod, driver storagev1.CSIDriverSpec) (err error) {
	if len(driver.TokenRequests) == 0 {
		return nil
	}
	if m.config.ControlPlane == nil {
		return fmt.Errorf("CSIDriver %s sets tokenRequests: %w", p.Driver, errNotJoined)
	}
	tokens := map[string]authenticationv1.TokenRequestStatus{}
	for _, request := range driver.TokenRequests {
		if tokens[request.Audience], err = m.config.ControlPlane.DriverToken(ctx, pod, request); err != nil {
			return err
		}
	}
	text, err := json.Marshal(tokens)
	field := &p.publish.Context
	if ptr.Deref(driver.ServiceAccountTokenInSecrets, false) {
		field = &p.publish.Secrets
	}
	values := map[string]string{}
	maps.Copy(values, *field)
	values[contextPrefix+"serviceAccount.tokens"], *field = string(text), values
	return err
}

// publishCSI needs the volume's lock, and its record.
func (m *Manager) publishCSI(ctx context.Context, p *plan) error {
	if p.Attached {
		// The controller may have begun to detach it since the plan was made.
		attachment, err := m.config.ControlPlane.UseAttachment(ctx, p.Driver, p.Handle)
		if err != nil {
			return err
		}
		p.stage.PublishContext, p.publish.PublishContext = attachment, attachment
	}
	// A node that is there already may lead to another disk by now.
	if stale, _ := p.present(); stale && p.Block {
		if err := p.driver.Unpublish(ctx, p.Handle, p.target()); err != nil {
			return err
		}
	}
	// Staging is repeated for each pod: only the driver knows whether it still holds.
	if p.Staged {
		if err := os.MkdirAll(p.stagingPath(), 0o750); err != nil {
			return err
		}
		if err := p.driver.Stage(ctx, p.stage); err != nil {
			return err
		}
	}
	if p.Block {
		if err := errors.Join(os.MkdirAll(filepath.Dir(p.target()), 0o750), p.linkDevice(p.target())); err != nil {
			return err
		}
	}
	if err := p.driver.Publish(ctx, p.publish, p.target(), p.ReadOnly); err != nil {
		return err
	}
	present, err := p.present()
	if err == nil && !present {
		err = fmt.Errorf("CSI driver %s reported success, but nothing is mounted at %s: does it share the kubelet's mounts?", p.Driver, p.target())
	}
	return err
}

// unpublishCSI needs the volume's lock.
func (m *Manager) unpublishCSI(ctx context.Context, p publication) error {
	driver, err := m.config.Drivers.Get(p.Driver)
	if err != nil {
		return err
	}
	if err := p.forgetProgress(); err != nil {
		return err
	}
	// berth's driver clears what a container has left in a claim. Others do not expect any.
	if p.Driver != v1alpha1.CSIDriverName && !p.Block {
		if err := teardown.Clear(p.target()); err != nil {
			return err
		}
	}
	if err := driver.Unpublish(ctx, p.Handle, p.target()); err != nil {
		return err
	}
	// This fails on a mount that the driver left, and on files written to the bare directory.
	if err := files.Remove(p.target()); err != nil {
		return err
	}
	return m.unstageIfLast(ctx, driver, p)
}

func (m *Manager) unstageIfLast(ctx context.Context, driver *csiclient.Driver, p publication) error {
	users, err := m.otherUsers(p)
	if err != nil {
		return err
	}
	if p.Block && len(users) == 0 {
		_ = os.Remove(filepath.Dir(p.target())) // It stays if the driver keeps files there.
	}
	staging := p.stagingPath()
	if !p.Staged || slices.ContainsFunc(users, func(user publication) bool { return user.stagingPath() == staging }) {
		return nil
	}
	if p.Driver != v1alpha1.CSIDriverName {
		if err := teardown.Clear(staging); err != nil {
			return err
		}
	}
	if err := driver.Unstage(ctx, p.Handle, staging); err != nil {
		return err
	}
	if mounted, err := mounts.IsMounted(staging); mounted || err != nil {
		return errors.Join(fmt.Errorf("CSI driver %s left %s mounted", p.Driver, staging), err)
	}
	if os.Remove(staging) == nil && !p.Block { // Likewise.
		_ = os.Remove(filepath.Dir(staging))
	}
	return nil
}
